"""vLLM as an engine: the files that it reads, its process, and its HTTP API."""
