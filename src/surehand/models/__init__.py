"""Private. The ready-made handlers, which the top-level package exports."""
