"""What tests and benchmarks share: seeded models, and a real server to run them on."""
