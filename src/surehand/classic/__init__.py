"""Private. TorchServe's behaviour without its JVM, for handlers that were written for it."""
