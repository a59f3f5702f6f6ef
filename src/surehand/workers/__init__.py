"""Private. A model's worker processes, with no HTTP, gRPC or KServe in them.

In the front end, `pool` admits requests and dispatches them, `group` restarts workers, and
`handle` talks to one of them. Each worker runs `loop`. Workers import this package too, so this
file imports nothing.
"""
