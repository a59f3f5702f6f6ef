"""Private. From the SOURCE on a command line to the models to serve.

`model_repository.ModelRepository` is the entry point for a server. It finds the versions in a store
with `scanner`, and opens each as a `ModelSource` with `sources`. Commands that work on one model,
such as `pack` and `tune`, call `sources.open_source` directly. `hub` and `storage` download a
SOURCE that is not on this machine, and `model_folder` decides what in a folder may run code.
"""
