"""The KV cache: its blocks, the prefix cache, and swapping."""
