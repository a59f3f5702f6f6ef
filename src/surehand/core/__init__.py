"""Private. The engine and all that it needs. It knows no server, and archives carry it."""
