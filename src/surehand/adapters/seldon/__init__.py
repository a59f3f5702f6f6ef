"""Runs a handler under Seldon Core's Python wrapper."""
