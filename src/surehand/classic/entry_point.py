"""Finding and initializing a classic handler by TorchServe's rules.

TorchServe's own loader is not used, because it imports torch and reports a handler's failed import
as a missing built-in handler.
"""

from __future__ import annotations

import importlib
import importlib.util
import os
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any

from ts.utils.util import list_classes_from_module

from surehand.core.engine.loading import Once
from surehand.core.errors import SetupError, quote
from surehand.core.logs import logger
from surehand.handler import Handler
from surehand.torchserve_files.manifest import module_of

EntryPoint = Callable[[Any, Any], Any]
"""A classic handler's `handle`, which takes a batch and the context."""


def initialize(handler: str, root: Path, context: Any) -> EntryPoint:
    add_to_path(root)
    file, has_function, _ = handler.partition(":")
    if has_function and "/" in file:  # TorchServe looks in such a handler's folder first.
        add_to_path(root / Path(file).parent)
    module = _import(module_of(handler))
    classes = list_classes_from_module(module)
    if any(issubclass(each, Handler) for each in classes):
        logger.warning(
            "%s has a surehand handler, which could not be told without running it, so it is "
            "served as on TorchServe. Use `surehand pack` to get its own batches and gRPC.",
            module.__name__,
        )
    for value in list(vars(module).values()):
        if type(value).__module__ == module.__name__:
            _initialize_only_once(value, context)
    if function := getattr(module, handler.partition(":")[2] or "handle", None):
        function(None, context)
        return function  # type: ignore[no-any-return]
    instance: Any = classes[0]() if len(classes) == 1 else None
    if not (handle := getattr(instance, "handle", None)) or not hasattr(instance, "initialize"):
        raise SetupError(
            f"{module.__name__} needs a function named handle, or exactly one class, with "
            "initialize and handle. For a handler of surehand's, subclass surehand.Handler."
        )
    _initialize_only_once(instance, context)
    instance.initialize(context)
    return handle  # type: ignore[no-any-return]


def with_envelope(handle: EntryPoint, envelope: str) -> EntryPoint:
    if not envelope:
        return handle
    module = f"ts.torch_handler.request_envelope.{envelope}"
    if not envelope.isidentifier() or not importlib.util.find_spec(module):
        raise SetupError(
            f"There is no service_envelope named {quote(envelope)}. "
            "Use body, json, kserve, kservev2 or auto."
        )
    wrapper = list_classes_from_module(importlib.import_module(module))[0](handle)
    return wrapper.handle  # type: ignore[no-any-return]


def add_to_path(folder: Path) -> None:
    """Let this process, and any that the handler starts, import from a folder."""
    sys.path.insert(0, str(folder))
    inherited = filter(None, [os.environ.get("PYTHONPATH")])
    os.environ["PYTHONPATH"] = os.pathsep.join([*inherited, str(folder)])
    importlib.invalidate_caches()


def _import(name: str) -> ModuleType:
    if importlib.util.find_spec(name):
        return importlib.import_module(name)
    if not importlib.util.find_spec(built_in := f"ts.torch_handler.{name}"):
        raise SetupError(
            f"The archive has no {quote(name + '.py')}, which its manifest or "
            "default_service_handler names."
        )
    try:
        return importlib.import_module(built_in)
    except ModuleNotFoundError as error:
        raise SetupError(
            f"TorchServe's {name} needs {error.name}, which is not installed. Its vision "
            "handlers need torchvision and captum."
        ) from None


def _initialize_only_once(instance: Any, context: Any) -> None:
    """Guard one instance, unlike `@guarded`, since a class here might hold several models."""
    if callable(getattr(instance, "initialize", None)):
        with suppress(AttributeError):
            instance.initialize = _OnlyOnce(instance.initialize, context)


class _OnlyOnce:
    def __init__(self, initialize: Callable[..., Any], context: Any) -> None:
        self._initialize = initialize
        self._context = context
        self._once: Once[Any] = Once()

    def __call__(self, *arguments: Any, **named: Any) -> Any:
        call, given = partial(self._initialize, *arguments, **named), [*arguments, *named.values()]
        return self._once.run(call) if len(given) == 1 and given[0] is self._context else call()

    def __reduce__(self) -> tuple[Any, ...]:
        """A handler that uses a process pool is pickled, and this object's lock cannot be."""
        return partial, (self._initialize,)
