"""An archive's Python files, parsed and never run."""

from __future__ import annotations

import ast
import re
import warnings
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import PurePosixPath

import surehand
from surehand.check.reading.source import Place, Source
from surehand.config.members import Members

_MOST_MODULES = 300
_NOT_HANDLERS = {"InvalidInput", "KServeModel", "guarded", "place"}
_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)


@dataclass(frozen=True)
class Import:
    module: str
    """In full, from the folder that the handler is in."""
    names: list[str]
    place: Place
    is_beyond_top: bool
    """A relative import with no package to be relative to."""


@dataclass
class Module:
    file: str
    source: Source
    tree: ast.Module
    error: SyntaxError | None = None

    def place(self, node: ast.stmt | ast.expr | SyntaxError) -> Place:
        starts = self.source.line_starts
        start = starts[min(node.lineno or 1, len(starts)) - 1]
        line = Place(self.source, start, start).whole_lines
        if isinstance(node, SyntaxError):
            return line
        end = node.end_col_offset if node.end_lineno == node.lineno else None
        before, upto = (line.text.encode()[:cut] for cut in (node.col_offset, end))
        return Place(self.source, *(start + len(x.decode(errors="ignore")) for x in (before, upto)))

    def statements(self, optional: bool = True) -> Iterator[ast.stmt]:
        """What importing it runs. Without `optional`, only what it is sure to run."""
        waiting = self.tree.body[::-1]
        while waiting:
            yield (statement := waiting.pop())
            if optional and not isinstance(statement, _SCOPES):
                waiting += _inner_statements(statement)[::-1]

    def imports(self) -> Iterator[Import]:
        """Those that are neither in a `try`, behind an `if`, nor in a function."""
        for node in self.statements(optional=False):
            if isinstance(node, ast.Import):
                yield from (Import(each.name, [], self.place(node), False) for each in node.names)
            elif isinstance(node, ast.ImportFrom):
                parts = self.file.split("/")
                base = parts[: -node.level] if node.level else []
                module = ".".join(filter(None, [*base, node.module]))
                names = [each.name for each in node.names]
                yield Import(module, names, self.place(node), node.level >= len(parts))


class Code:
    def __init__(self, archive: str, members: Members, handler_file: str) -> None:
        handler = PurePosixPath(handler_file)
        self._root = "".join(f"{folder}/" for folder in handler.parent.parts)
        self._archive, self._texts = archive, members.texts
        self.files = {n.removeprefix(self._root) for n in members.sizes if n.startswith(self._root)}
        """What lies beside the handler and below it."""
        self.handler = self._parse(handler.stem)

    @cached_property
    def importable(self) -> set[str]:
        """Every module and package that the archive carries."""
        names = set()
        for file in self.files:
            if file.endswith((".py", ".pyc", ".so")):
                *folders, last = file.split("/")[-20:]
                parts = [*folders, last.partition(".")[0]]
                names |= {".".join(parts[: end + 1]) for end in range(len(parts))}
        return names

    @cached_property
    def modules(self) -> list[Module]:
        """The handler, and the archive's own modules that it leads to."""
        modules = [self.handler] if self.handler else []
        seen = {module.file for module in modules}
        for module in modules:
            for name in _modules_run_by(module.imports()):
                is_own = name.partition(".")[0] != "surehand" and len(modules) < _MOST_MODULES
                if is_own and (file := self._file_of(name)) and file not in seen:
                    seen.add(file)
                    modules += filter(None, [self._parse(name)])
        return modules

    @cached_property
    def has_surehand_handler(self) -> bool:
        return any(_subclasses_a_handler(module) for module in self.modules)

    def _file_of(self, module: str) -> str | None:
        stem = module.replace(".", "/")
        return next((f for f in (f"{stem}/__init__.py", f"{stem}.py") if f in self.files), None)

    def _parse(self, module: str) -> Module | None:
        file = self._file_of(module)
        if not file or (content := self._texts.get(self._root + file)) is None:
            return None
        text = content.decode("utf-8-sig", "replace")
        source = Source(f"{self._archive}/{self._root}{file}", text)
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


def _subclasses_a_handler(module: Module) -> bool:
    handlers = set(surehand.__all__) - _NOT_HANDLERS
    statements = list(module.statements())
    imported = {
        name
        for node in statements
        if isinstance(node, ast.ImportFrom) and re.match(r"surehand\b", node.module or "")
        for each in node.names
        for name in (handlers if each.name == "*" else [each.asname or each.name])
        if each.name in {*handlers, "*"}
    }
    packages = {
        each.asname or each.name
        for node in statements
        if isinstance(node, ast.Import)
        for each in node.names
        if each.name == "surehand"
    }
    return any(
        getattr(base, "id", "") in imported
        or (
            isinstance(base, ast.Attribute)
            and getattr(base.value, "id", "") in packages
            and base.attr in handlers
        )
        for node in statements
        if isinstance(node, ast.ClassDef)
        for base in node.bases
    )
