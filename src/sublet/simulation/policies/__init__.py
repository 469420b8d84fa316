"""Baseline policies. Each is a file with a `key`, by which prompts go in rising order."""
