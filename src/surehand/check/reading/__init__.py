"""Private. Each file as TorchServe reads it, with the place of every value. Nothing here judges."""
