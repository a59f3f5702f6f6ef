"""Items a second with a 100 ms lookup for each item: awaited, on threads, and blocking.

The limit for 64 callers who each wait for their answer is 640 a second.

    python benchmarks/async_lookups.py [--seconds 10]
"""
