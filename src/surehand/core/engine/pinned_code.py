"""Importing a handler's modules as they once were, whatever their files hold now."""

from __future__ import annotations

import sys
from collections.abc import Mapping
from importlib.abc import MetaPathFinder
from importlib.machinery import ModuleSpec, SourceFileLoader
from importlib.util import spec_from_file_location
from pathlib import Path
from types import CodeType

Sources = Mapping[Path, bytes]


class _PinnedLoader(SourceFileLoader):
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
