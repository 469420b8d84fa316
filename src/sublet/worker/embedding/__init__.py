"""Embedding functions, whose ONNX graphs run in confined processes."""
