"""Turns request bytes into items and answers into response bytes, under any server."""
