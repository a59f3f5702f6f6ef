"""Continuous batching for the generators: sequences join and leave a batch between steps."""
