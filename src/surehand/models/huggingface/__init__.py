"""Private. The handlers for folders that transformers saved."""
