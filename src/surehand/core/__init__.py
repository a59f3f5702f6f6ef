"""The engine and what it needs. Archives carry this package, so it imports no server."""
