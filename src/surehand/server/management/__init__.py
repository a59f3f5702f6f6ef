"""TorchServe's management API, and KServe's repository routes, on the one registry."""
