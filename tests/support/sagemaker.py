"""SageMaker models on disk."""

import tarfile

from support.projects import write_tree

GREETER = """
import json, os, time
from pathlib import Path

from phrases import END

def model_fn(model_dir):
    return Path(model_dir, "weights/greeting.txt").read_text()

def transform_fn(model, body, content_type, accept):
    name = json.loads(body)
    if name == "crash":
        os._exit(1)
    if name == "hang":
        time.sleep(600)
    return json.dumps(f"{model} {name}{END}")
"""


def greeter(folder, greeting="Hello", **more):
    """A model that needs no torch, with a module of its own and a file in a subfolder."""
    files = {"code/inference.py": GREETER, "code/phrases.py": "END = '!'", **more}
    return write_tree(folder, {**files, "weights/greeting.txt": greeting})


def tarball(folder, path, prefix=""):
    """The folder's contents with no top folder, as SageMaker's SDK packs them."""
    path.parent.mkdir(exist_ok=True)
    with tarfile.open(path, "w:gz") as archive:
        for each in sorted(folder.iterdir()):
            archive.add(each, prefix + each.name)
    return path
