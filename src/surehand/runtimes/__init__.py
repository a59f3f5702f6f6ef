"""Private. Ways to run a module faster without changing its answers."""
