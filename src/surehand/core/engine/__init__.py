"""Private. Loads a handler once and runs requests through it in chunks. Knows no server."""
