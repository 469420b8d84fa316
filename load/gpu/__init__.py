"""Benchmarks of the GPU back end, and the folder that takes them to a host with no network."""
