"""Loads a handler once and runs requests through it in chunks, under any server."""
