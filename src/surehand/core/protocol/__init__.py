"""Private. Request bytes to items, and answers to response bytes. Knows no server."""
