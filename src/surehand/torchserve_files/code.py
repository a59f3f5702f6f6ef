"""An archive's Python files, parsed to find the handler and its imports. They are never run."""

from __future__ import annotations

import ast
import warnings
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import PurePosixPath

from surehand import _MODULES
from surehand.torchserve_files.location import Location, SourceFile
from surehand.torchserve_files.members import Members

_MAX_MODULES = 300
_MAX_MODULES_SEARCHED = 100  # Searching each module can add a level of recursion.
_HANDLERS = {name for name, module in _MODULES.items() if module.startswith(("handler", "models."))}
_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)


@dataclass(frozen=True)
class Import:
    module: str
    """The module's full name, relative to the handler's folder."""
    names: list[str]
    place: Location
    is_beyond_top: bool
    """Whether it is a relative import in a file that has no package."""


@dataclass
class Module:
    file: str
    source: SourceFile
    tree: ast.Module
    error: SyntaxError | None = None

    def place(self, node: ast.stmt | ast.expr | SyntaxError) -> Location:
        starts = self.source.line_starts
        start = starts[min(node.lineno or 1, len(starts)) - 1]
        line = Location(self.source, start, start).whole_lines
        if isinstance(node, SyntaxError):
            return line
        end = node.end_col_offset if node.end_lineno == node.lineno else None
        before, upto = (line.text.encode()[:cut] for cut in (node.col_offset, end))
        return Location(
            self.source, *(start + len(x.decode(errors="ignore")) for x in (before, upto))
        )

    def statements(self, optional: bool = True) -> Iterator[ast.stmt]:
        """The statements that an import runs. `optional` adds those in an `if` or a `try`."""
        waiting = self.tree.body[::-1]
        while waiting:
            yield (statement := waiting.pop())
            if optional and not isinstance(statement, _SCOPES):
                waiting += _inner_statements(statement)[::-1]

    def bound_names(self) -> set[str]:
        names = set()
        for node in self.statements():
            if isinstance(node, (ast.Import, ast.ImportFrom)):
                names |= {each.asname or each.name for each in node.names}
            elif isinstance(node, (ast.Assign, ast.AnnAssign)):
                stored = (each for each in ast.walk(node) if isinstance(each, ast.Name))
                names |= {each.id for each in stored if isinstance(each.ctx, ast.Store)}
            names.add(getattr(node, "name", ""))
        return names

    def source_of(self, node: ast.ImportFrom) -> str:
        base = self.file.split("/")[: -node.level] if node.level else []
        return ".".join(filter(None, [*base, node.module]))

    def imports(self) -> Iterator[Import]:
        """The imports that always run: those outside any `try`, `if` or function."""
        for node in self.statements(optional=False):
            if isinstance(node, ast.Import):
                yield from (Import(each.name, [], self.place(node), False) for each in node.names)
            elif isinstance(node, ast.ImportFrom):
                names = [each.name for each in node.names]
                is_beyond_top = node.level > self.file.count("/")
                yield Import(self.source_of(node), names, self.place(node), is_beyond_top)


class Code:
    def __init__(self, archive: str, members: Members, handler_file: str) -> None:
        handler = PurePosixPath(handler_file)
        self._root = "".join(f"{folder}/" for folder in handler.parent.parts)
        self._archive, self._texts = archive, members.texts
        self.files = {n.removeprefix(self._root) for n in members.sizes if n.startswith(self._root)}
        """The files in the handler's folder and its subfolders."""
        self.handler = self._parse(handler.stem)
        self._handlers: dict[str, set[str]] = {}

    @cached_property
    def importable(self) -> set[str]:
        """The name of every module and package in the archive."""
        names = set()
        for file in self.files:
            if file.endswith((".py", ".pyc", ".so")):
                *folders, last = file.split("/")[-20:]
                parts = [*folders, last.partition(".")[0]]
                names |= {".".join(parts[: end + 1]) for end in range(len(parts))}
        return names

    @cached_property
    def modules(self) -> list[Module]:
        """The handler's module, and the archive's modules that it imports, directly or not."""
        modules = [self.handler] if self.handler else []
        seen = {module.file for module in modules}
        for module in modules:
            for name in _modules_run_by(module.imports()):
                is_own = name.partition(".")[0] != "surehand" and len(modules) < _MAX_MODULES
                if is_own and (file := self._file_of(name)) and file not in seen:
                    seen.add(file)
                    modules += filter(None, [self._parse(name)])
        return modules

    @cached_property
    def has_surehand_handler(self) -> bool:
        """Whether TorchServe would call a `surehand.Handler`. If that is unclear, it is False."""
        if not self.handler or "handle" in self.handler.bound_names():
            return False
        handlers = self._handlers_in(self.handler)
        classes = {n.name for n in self.handler.statements() if isinstance(n, ast.ClassDef)}
        # A file that defines no class serves the handler that it imports.
        return bool(handlers & classes if classes else {n for n in handlers if "." not in n})

    def _handlers_in(self, module: Module) -> set[str]:
        """The names, plain or dotted, that refer to a surehand handler class in this module."""
        if module.file in self._handlers:
            return self._handlers[module.file]
        found = self._handlers[module.file] = set()
        for node in module.statements():
            if isinstance(node, ast.Import):
                for each in node.names:
                    found |= {f"{each.asname or each.name}.{n}" for n in self._offered(each.name)}
            elif isinstance(node, ast.ImportFrom):
                source = module.source_of(node)
                offered = self._offered(source)
                for each in node.names:
                    name = each.asname or each.name
                    found |= offered if name == "*" else {name} if each.name in offered else set()
                    if self._file_of(inner := f"{source}.{each.name}"):
                        found |= {f"{name}.{n}" for n in self._offered(inner)}
            elif isinstance(node, ast.ClassDef) and found & set(map(_dotted, node.bases)):
                found.add(node.name)
        return found

    def _offered(self, name: str) -> set[str]:
        if name.partition(".")[0] == "surehand":
            return _HANDLERS
        module = self._by_file.get(self._file_of(name) or "")
        if not module or len(self._handlers) > _MAX_MODULES_SEARCHED:
            return set()
        return {each for each in self._handlers_in(module) if "." not in each}

    @cached_property
    def _by_file(self) -> dict[str, Module]:
        return {module.file: module for module in self.modules}

    def _file_of(self, module: str) -> str | None:
        stem = module.replace(".", "/")
        return next((f for f in (f"{stem}/__init__.py", f"{stem}.py") if f in self.files), None)

    def _parse(self, module: str) -> Module | None:
        file = self._file_of(module)
        if not file or (content := self._texts.get(self._root + file)) is None:
            return None
        text = content.decode("utf-8-sig", "replace")
        source = SourceFile(f"{self._archive}/{self._root}{file}", text)
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                return Module(file, source, ast.parse(content))
        except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
            error = error if isinstance(error, SyntaxError) else SyntaxError("it cannot be parsed")
            return Module(file, source, ast.Module([], []), error)


def _inner_statements(statement: ast.stmt) -> list[ast.stmt]:
    if isinstance(statement, ast.If):
        words = {getattr(n, "id", "") or getattr(n, "attr", "") for n in ast.walk(statement.test)}
        if words & {"__name__", "TYPE_CHECKING"}:
            return statement.orelse
    inner: list[ast.stmt] = []
    for child in ast.iter_child_nodes(statement):
        if not isinstance(child, ast.expr):
            inner += [child] if isinstance(child, ast.stmt) else getattr(child, "body", [])
    return inner


def _modules_run_by(imports: Iterable[Import]) -> Iterator[str]:
    for each in imports:
        parts = each.module.split(".")[:20]
        yield from (".".join(parts[: end + 1]) for end in range(len(parts)))
        yield from (f"{each.module}.{name}" for name in each.names)


def _dotted(node: ast.expr) -> str:
    parts = []
    while isinstance(node, ast.Attribute):
        parts.append(node.attr)
        node = node.value
    return ".".join([getattr(node, "id", ""), *parts[::-1]])
