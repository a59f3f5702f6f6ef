"""Private. The writers of `config.properties` and `model-config.yaml`, tuned for a machine."""
