"""Private. Thin translations that run inside another server's worker."""
