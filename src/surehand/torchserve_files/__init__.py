"""Private. An existing TorchServe deployment, read as TorchServe reads it. None of it is run."""
