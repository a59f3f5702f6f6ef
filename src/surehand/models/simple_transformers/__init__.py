"""Private. The handlers for folders that SimpleTransformers saved."""
