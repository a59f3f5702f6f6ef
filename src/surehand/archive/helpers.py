"""What a handler file needs, read from its code without running it."""

from __future__ import annotations

import ast
from dataclasses import dataclass, field
from pathlib import Path

from surehand.errors import SetupError


@dataclass
class Needs:
    local: set[Path] = field(default_factory=set)
    """The files and folders beside the handler that its code imports or names."""
    modules: set[str] = field(default_factory=set)
    """The other top-level modules that it imports."""
    names: set[str] = field(default_factory=set)
    """The names that it takes from other modules, to spot a ready-made handler."""


def needs_of(handler: Path, model_dir: Path) -> Needs:
    beside = {path.name: path for path in handler.parent.iterdir()}
    needs = Needs({handler})
    unread = [handler]
    while unread:
        imported, named = _scan(unread.pop(), needs, must_parse=len(needs.local) == 1)
        found: set[Path] = set()
        for module in imported - {"surehand"}:
            files = {path for path in beside.values() if _provides(path, module)}
            found |= files
            needs.modules |= set() if files else {module}
        for text in named:
            # Covers open(HERE / "labels.json") and import_module("helper"). The model folder
            # goes into the archive anyway, and must not go twice.
            first = text.removeprefix("./").partition("/")[0]
            candidates = {beside.get(first), beside.get(f"{first.partition('.')[0]}.py")}
            found |= {path for path in candidates if path and not model_dir.is_relative_to(path)}
        for path in found - needs.local:
            unread += path.rglob("*.py") if path.is_dir() else [path] * (path.suffix == ".py")
        needs.local |= found
    return needs


def _provides(path: Path, module: str) -> bool:
    if path.name.partition(".")[0] != module:
        return False
    if path.is_dir():
        return path.name == module and any(path.rglob("*.py"))
    return path.suffix in (".py", ".so")


def _scan(file: Path, needs: Needs, must_parse: bool) -> tuple[set[str], set[str]]:
    """The top-level modules that a file imports, and its short string literals."""
    imported: set[str] = set()
    named: set[str] = set()
    try:
        tree = ast.parse(file.read_bytes(), file.name)
    except (SyntaxError, ValueError) as error:
        if must_parse:
            raise SetupError(
                f"Importing {file.name} failed: {type(error).__name__}: {error}"
            ) from None
        return imported, named  # If the handler really imports it, the trial run says so.
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            imported |= {alias.name.partition(".")[0] for alias in node.names}
        elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
            imported.add(node.module.partition(".")[0])
            needs.names |= {alias.name for alias in node.names}
        elif isinstance(node, ast.Attribute):
            needs.names.add(node.attr)
        elif (
            isinstance(node, ast.Constant) and isinstance(node.value, str) and len(node.value) < 256
        ):
            named.add(node.value)
    return imported, named
