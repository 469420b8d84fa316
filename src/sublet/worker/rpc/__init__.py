"""Both ends of the gRPC service, and how they find and trust each other."""
