"""Private. A handler under Seldon Core's Python wrapper."""
