"""The database with its tables and migrations, and the stores of artifacts and blobs."""
