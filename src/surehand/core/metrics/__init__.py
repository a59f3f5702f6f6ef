"""The metrics that a handler reports itself. A worker adds them up until its server takes them."""
