"""Finding and initializing a classic handler by TorchServe's rules.

TorchServe's own loader imports torch, and hides a failed import behind a second one.
"""

from __future__ import annotations

import importlib
import importlib.util
import os
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from types import ModuleType
from typing import Any

from ts.utils.util import list_classes_from_module

from surehand.config.manifest import module_of
from surehand.engine.once import Once
from surehand.errors import SetupError, quote

Entry = Callable[[Any, Any], Any]
"""Takes a batch and the context."""


def start(handler: str, root: Path, context: Any) -> Entry:
    module = _import(module_of(handler), root)
    for value in list(vars(module).values()):
        if type(value).__module__ == module.__name__:
            _initialize_only_once(value, context)
    if function := getattr(module, handler.partition(":")[2] or "handle", None):
        function(None, context)
        return function  # type: ignore[no-any-return]
    classes = list_classes_from_module(module)
    if len(classes) != 1 or not hasattr(classes[0], "handle"):
        raise SetupError(
            f"{module.__name__} needs a function named handle, or exactly one class, with "
            "initialize and handle. For a handler of surehand's, subclass surehand.Handler."
        )
    instance = classes[0]()
    _initialize_only_once(instance, context)
    instance.initialize(context)
    return instance.handle  # type: ignore[no-any-return]


def enveloped(entry: Entry, envelope: str) -> Entry:
    if not envelope:
        return entry
    module = f"ts.torch_handler.request_envelope.{envelope}"
    if not envelope.isidentifier() or not importlib.util.find_spec(module):
        raise SetupError(
            f"There is no service_envelope named {quote(envelope)}. "
            "Use body, json, kserve or kservev2."
        )
    wrapper = list_classes_from_module(importlib.import_module(module))[0](entry)
    return wrapper.handle  # type: ignore[no-any-return]


def _import(name: str, root: Path) -> ModuleType:
    sys.path.insert(0, str(root))
    inherited = filter(None, [os.environ.get("PYTHONPATH")])
    os.environ["PYTHONPATH"] = os.pathsep.join([*inherited, str(root)])
    importlib.invalidate_caches()
    for candidate in (name, f"ts.torch_handler.{name}"):
        if importlib.util.find_spec(candidate):
            return importlib.import_module(candidate)
    raise SetupError(f"The archive has no {quote(name + '.py')}, which its manifest names.")


def _initialize_only_once(instance: Any, context: Any) -> None:
    """By instance, unlike `@guarded`: nobody has promised that a class holds only one model."""
    initialize = getattr(instance, "initialize", None)
    if not callable(initialize):
        return
    once: Once[Any] = Once()

    def guarded(*arguments: Any, **named: Any) -> Any:
        given = [*arguments, *named.values()]
        if len(given) == 1 and given[0] is context:
            return once.run(lambda: initialize(*arguments, **named))
        return initialize(*arguments, **named)

    with suppress(AttributeError):
        instance.initialize = guarded
