"""Private. A model's worker processes, with no HTTP, gRPC or KServe in them."""
