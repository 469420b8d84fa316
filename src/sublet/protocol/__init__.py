"""The typed requests and events between gateways and workers."""
