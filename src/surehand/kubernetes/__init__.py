"""Private. The manifests that run a model on KServe."""
