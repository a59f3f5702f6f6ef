"""Private. The configuration files that TorchServe reads."""
