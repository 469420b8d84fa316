"""Child processes for what tenants can make run long or crash."""
