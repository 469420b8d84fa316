"""GPUs: the engine on torch, with Triton kernels."""
