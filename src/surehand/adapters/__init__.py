"""Runs a handler inside another server's worker: TorchServe, Multi Model Server or Seldon."""
