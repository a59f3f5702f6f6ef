"""Private. Generates the Kubernetes manifests that run a model on KServe."""
