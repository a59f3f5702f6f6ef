"""Validates items and parameters against a handler's annotations, and converts its answers."""
