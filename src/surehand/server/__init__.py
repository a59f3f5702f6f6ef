"""Private. The built-in server's front end: HTTP and gRPC in front of each model's worker pool.

`routes` has the HTTP route table, and `endpoint` takes an inference request through a pool.
"""
