"""Imports a handler's file and finds the handler class in it."""

from __future__ import annotations

import importlib.util
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field
from importlib.abc import MetaPathFinder
from importlib.machinery import ModuleSpec, SourceFileLoader
from importlib.util import spec_from_file_location
from pathlib import Path
from types import CodeType, ModuleType

from surehand.core.errors import SetupError, quote, suggest
from surehand.core.schema.signature import model_hook

Sources = Mapping[Path, bytes]


@dataclass(frozen=True)
class HandlerFile:
    """A handler's file. Calling it imports the file and returns the handler class."""

    path: Path
    class_name: str | None = None
    pinned: Sources = field(default_factory=dict)
    """The source to import for each of these files, even if the file has been edited since."""

    def __call__(self) -> type:
        if self.pinned:
            pin_imports(self.path.parent, self.pinned)
        return find_handler(_import_file(self.path, self.pinned), self.class_name)

    def __str__(self) -> str:
        return self.path.name


def _import_file(path: Path, pinned: Sources) -> ModuleType:
    """Import under the file's own name, so that its helpers and pickles can find it."""
    name = path.stem
    if name in sys.modules and Path(getattr(sys.modules[name], "__file__", "") or "") != path:
        name = f"surehand_handler_{name}"
    if name in sys.modules and getattr(sys.modules[name], "__file__", None) == str(path):
        return sys.modules[name]
    if str(path.parent) not in sys.path:
        sys.path.insert(0, str(path.parent))
    importlib.invalidate_caches()
    spec = spec_for(name, path, pinned)
    if not spec or not spec.loader:
        raise SetupError(f"{path.name} is not a Python file.")
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except BaseException:
        sys.modules.pop(name, None)
        raise
    return module


def _classes_of(module: ModuleType) -> list[type]:
    classes = [each for each in vars(module).values() if isinstance(each, type)]
    return [each for each in classes if each.__module__ == module.__name__]


def find_handler(module: ModuleType, class_name: str | None = None) -> type:
    """Return the named class, or else the file's only handler that is not private or a base."""
    file = Path(module.__file__ or module.__name__).name
    handlers = {
        name: value
        for name, value in vars(module).items()
        if isinstance(value, type) and getattr(value, "_is_surehand_handler", False)
    }
    if class_name:
        if class_name not in handlers:
            hint = suggest(class_name, set(handlers) - {"Handler", "StreamHandler"})
            raise SetupError(f"{file} has no handler named {quote(class_name)}. {hint}")
        return handlers[class_name]
    own = {cls for cls in handlers.values() if cls.__module__ == module.__name__}
    found = own or {cls for cls in handlers.values() if model_hook(cls)}
    found = {cls for cls in found if not any(cls in other.__mro__[1:] for other in found)}
    found = {cls for cls in found if model_hook(cls)} or found
    found = {cls for cls in found if not cls.__name__.startswith("_")} or found
    if not found and any(hasattr(each, "handle") for each in (module, *_classes_of(module))):
        raise SetupError(
            f"{file} has no subclass of surehand.Handler. If it is a handler for TorchServe, "
            "serve its archive from torch-model-archiver instead."
        )
    if not found:
        raise SetupError(f"{file} has no subclass of surehand.Handler. Add one.")
    if len(found) > 1:
        names = sorted(cls.__name__ for cls in found)
        raise SetupError(
            f"{file} has several handlers: {', '.join(names)}. Give surehand one, as in "
            f"{file}:{names[0]}, or start the others' names with an underscore."
        )
    return found.pop()


class _PinnedLoader(SourceFileLoader):
    """Imports a module from saved source, whatever its file holds now."""

    def __init__(self, name: str, path: Path, source: bytes) -> None:
        super().__init__(name, str(path))
        self._source = source

    def get_code(self, fullname: str) -> CodeType:
        return compile(self._source, self.path, "exec", dont_inherit=True)


def spec_for(name: str, path: Path, pinned: Sources) -> ModuleSpec | None:
    loader = _PinnedLoader(name, path, pinned[path]) if path in pinned else None
    return spec_from_file_location(name, path, loader=loader)


class _Finder(MetaPathFinder):
    def __init__(self, folder: Path, pinned: Sources) -> None:
        self._folder = folder
        self._pinned = pinned

    def find_spec(self, fullname: str, *_: object, **__: object) -> ModuleSpec | None:
        stem = self._folder.joinpath(*fullname.split("."))
        for path in (stem / "__init__.py", stem.with_suffix(".py")):
            if path in self._pinned:
                return spec_for(fullname, path, self._pinned)
        return None


def pin_imports(folder: Path, pinned: Sources) -> None:
    sys.meta_path.insert(0, _Finder(folder, pinned))
