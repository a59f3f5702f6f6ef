"""A module-level `handle` that answers with all that it was given."""

import os
import sys
import threading
from pathlib import Path

LOADS = []


def handle(data, context):
    if data is None:
        LOADS.append([context.get_request_id(), context.request_processor])
        return None
    return [_describe(row, index, context) for index, row in enumerate(data)]


def _describe(row, index, context):
    headers = context.get_all_request_header(index)
    if headers.get("X-Show") == "context":
        return _surroundings(context)
    if headers.get("X-Show") == "id":
        return context.get_request_id(index)
    # A repr shows Python's types. TorchServe keeps headers in a hash map, so they have no order.
    return {"row": repr(row), "headers": dict(sorted(headers.items()))}


def _surroundings(context):
    properties = dict(context.system_properties)
    folder = Path(properties["model_dir"]).resolve()
    properties["model_dir"] = type(properties["model_dir"]).__name__
    return {
        "context": f"{type(context).__module__}.{type(context).__name__}",
        "model_name": context.model_name,
        "system_properties": properties,
        "manifest": context.manifest,
        "model_yaml_config": context.model_yaml_config,
        "request_ids": [repr(key) for key in context.request_ids],
        "files": sorted(path.name for path in folder.iterdir() if path.name != "__pycache__"),
        "works_in_model_dir": Path.cwd().resolve() == folder,
        "model_dir_is_writable": os.access(folder, os.W_OK),
        "model_dir_is_on_path": folder in [Path(entry).resolve() for entry in sys.path],
        "module": __name__,
        "on_main_thread": threading.current_thread() is threading.main_thread(),
        "loads": LOADS,
    }
