"""Private. What an operator can see: metrics, and the trace of each request."""
