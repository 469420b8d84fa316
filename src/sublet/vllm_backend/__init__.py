"""vLLM as a runner: the files that it reads, its process, and its HTTP API."""
