"""Private. What a handler's signature accepts, and the plain values that its answers become."""
