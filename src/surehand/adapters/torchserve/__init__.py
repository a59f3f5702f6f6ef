"""The entry points that a worker of TorchServe, or of Multi Model Server, calls.

Every packed archive imports `handle` from here, so that name is part of the archive format.
"""

from __future__ import annotations

import os
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any, Callable

from surehand.adapters.mms import defer_to_workers, is_mms
from surehand.adapters.record import METADATA_FILE, parse_metadata
from surehand.adapters.torchserve.worker import Locate, MmsWorker, Worker
from surehand.core.engine.discovery import find_handler

Batch = list[dict[str, Any]]

_workers: dict[object, Worker] = {}


def handle(data: Batch | None, context: Any) -> list[bytes] | None:
    """The entry point of an archive from `surehand pack`.

    It imports the handler itself, so that it can report a failed import to callers.
    """
    return _enter(_worker(METADATA_FILE, context, _locate_packed), data, context)


def add_handle_to_module(module: ModuleType | None) -> None:
    """Add `handle` to a handler's module, as TorchServe otherwise refuses a file of two classes."""
    if module is None or module.__name__.startswith("surehand."):
        return
    existing = vars(module).get("handle")
    # A closed file from `with open(...) as handle` may be replaced.
    is_closed_file = getattr(existing, "closed", False) is True
    if existing is None or is_closed_file or getattr(existing, "func", None) is _handle_module:
        vars(module)["handle"] = partial(_handle_module, module)


def worker_for(handler: Any, context: Any) -> Worker:
    return _worker(type(handler), context, lambda root: (lambda: handler, root))


def initialize(handler: Any, context: Any) -> None:
    if defer_to_workers(context, partial(initialize, handler, context)):
        return
    loaded = worker_for(handler, context).load(context).handler
    if loaded is not handler:
        handler.__dict__ = loaded.__dict__


def _handle_module(module: ModuleType, data: Batch | None, context: Any) -> list[bytes] | None:
    find: Callable[[], type] = partial(find_handler, module)
    try:
        key: object = find()  # `worker_for` uses this key too, so both share one load.
    except Exception:
        key = module  # The worker meets this error again, and reports it.
    return _enter(_worker(key, context, lambda root: (find, root)), data, context)


def _locate_packed(root: Path) -> tuple[Callable[[], Any], Path]:
    metadata = parse_metadata((root / METADATA_FILE).read_bytes(), "The archive")
    # A plain archive and the built-in server also run a handler in its own folder.
    os.chdir(metadata.handler(root).path.parent)
    return metadata.handler(root), root / metadata.model_dir


def _worker(key: object, context: Any, locate: Locate) -> Worker:
    key = (key, context.system_properties["model_dir"])
    kind = MmsWorker if is_mms(context) else Worker
    return _workers.get(key) or _workers.setdefault(key, kind(locate))


def _enter(worker: Worker, data: Batch | None, context: Any) -> list[bytes] | None:
    if data is not None:
        return worker.answer(data, context)
    if not defer_to_workers(context, partial(worker.start, context)):
        worker.start(context)
    return None
