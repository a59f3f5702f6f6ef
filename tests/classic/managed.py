"""A store whose models are registered through the management API, on both servers."""

import re
from contextlib import contextmanager

from check.samples import archive

from classic.stores import on_both

TELLER = """
def handle(data, context):
    version = context.manifest["model"]["modelVersion"]
    told = f"{context.model_name} {version} {context.system_properties['batch_size']}"
    return data and [told for _ in data]
"""
# A worker of TorchServe's imports torch for one class, which takes most of its start.
FILES = {"torch.py": "class Tensor: ...", "other.py": "def handle(d, c): return d and ['other']"}


@contextmanager
def managed_pair(folder):
    """`first` is loaded at the start. The tests register the rest, and unregister them again."""
    store, elsewhere = folder / "model-store", folder / "elsewhere"
    how = {"handler": TELLER, "files": FILES}
    archive(store / "first.mar", **how)
    archive(store / "m.mar", **how)
    archive(store / "m2.mar", "m", "2.0", **how)
    archive(store / "tarred.tar.gz", **how)
    archive(store / "unpacked", **how)
    archive(store / "sized.mar", yaml="minWorkers: 2\nmaxWorkers: 3\nbatchSize: 4", **how)
    archive(store / "broken.mar", handler="raise ValueError('hunter2')", files=FILES)
    archive(elsewhere / "allowed.mar", **how)
    archive(folder / "outside", **how)
    (store / "torn.mar").write_bytes(b"PK")
    allowed = re.escape(elsewhere.as_uri()).replace("\\", "\\\\")
    properties = f"load_models=first.mar\nenable_model_api=true\nallowed_urls={allowed}/.*\n"
    properties += 'models={"first": {"1.0": {"minWorkers": 1, "maxWorkers": 1}}}\n'
    flags = ["--enable-model-api", "--management-port", "0", "--metrics-port", "0"]
    flags += ["--grpc-management-port", "0"]
    properties += "metrics_mode=prometheus\n"
    with on_both(folder, properties, "first", *flags) as pair:
        for server in pair:
            server.folder = folder
        yield pair
