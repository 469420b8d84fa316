"""A call's life in the gateway, from its prompt and its hold to its charge."""
