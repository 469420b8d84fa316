"""What stays in memory: one budget, and the instances that draw on it."""
