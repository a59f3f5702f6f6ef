"""Private. What differs in a worker of Multi Model Server."""
