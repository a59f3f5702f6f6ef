"""TorchServe's two gRPC services, for the clients that were generated from its .proto files."""
