"""The `sublet` command, with all that it does through the REST API."""
