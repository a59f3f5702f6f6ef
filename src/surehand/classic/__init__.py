"""Private. Running a handler that was written for TorchServe, without TorchServe's Java front end.

`requests`, `forms` and `replies` do that front end's work. The other modules run in a worker.
"""
