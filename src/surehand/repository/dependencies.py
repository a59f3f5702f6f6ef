"""The files and packages that a handler needs, found without running its code."""

from __future__ import annotations

import ast
import json
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement

from surehand.core.errors import SetupError, quote
from surehand.models.catalog import CATALOG
from surehand.models.model_files import loadable_files, modules_for, sklearn_files
from surehand.models.packages import has_own_code, possible_modules

_TAKES_A_PATH = re.compile("[Pp]ath|join|open|load|read|dir|import|with_name|from_pretrained")


@dataclass
class Dependencies:
    local: set[Path] = field(default_factory=set)
    """The files and folders beside the handler that its code imports or names."""
    code: set[Path] = field(default_factory=set)
    """The Python files in `local`, including those inside packages."""
    modules: set[str] = field(default_factory=set)
    """The other top-level modules that it imports."""
    names: set[str] = field(default_factory=set)
    """The names that it takes from other modules, which reveal any ready-made handler."""

    def all_modules(self) -> set[str]:
        """Return `modules`, with the libraries of each ready-made handler that the code uses."""
        ready_made = (entry.modules for entry in CATALOG if entry.class_name in self.names)
        return self.modules.union(*ready_made)


def dependencies_of(handler: Path, model_dir: Path) -> Dependencies:
    beside = {path.name: path for path in handler.parent.iterdir()}
    dependencies = Dependencies({handler})
    unread = [handler]
    while unread:
        dependencies.code.add(unread[-1])
        imported, named = _scan(unread.pop(), dependencies, must_parse=len(dependencies.local) == 1)
        found: set[Path] = set()
        for module in imported - {"surehand"}:
            files = {path for path in beside.values() if _provides(path, module)}
            found |= files
            dependencies.modules |= set() if files else {module}
        for text in named:
            # Covers open(HERE / "labels.json") and import_module("helper"). The model folder
            # goes into the archive anyway, and must not go twice.
            first = text.removeprefix("./").partition("/")[0]
            candidates = {beside.get(first), beside.get(f"{first.partition('.')[0]}.py")}
            found |= {path for path in candidates if path and not model_dir.is_relative_to(path)}
        for path in found - dependencies.local:
            if path.is_dir():
                unread += path.rglob("*.py")
            elif path.suffix == ".py":
                unread.append(path)
        dependencies.local |= found
    with suppress(SetupError):  # A config.json that is not JSON may be the handler's own.
        dependencies.modules |= _needed_by_files(model_dir, dependencies)
    return dependencies


def _needed_by_files(model_dir: Path, code: Dependencies) -> set[str]:
    """The modules that the model's files need, which the handler's own code need not import."""
    modules: set[str] = set()
    if not model_dir.is_dir():
        return modules
    if code.all_modules() & {"transformers", "sentence_transformers", "simpletransformers"}:
        modules |= possible_modules(model_dir)
        for file in set(model_dir.glob("*.py")) - code.code if has_own_code(model_dir) else ():
            modules |= _scan(file, Dependencies(), must_parse=False)[0]
    if code.names & {"SklearnModel", "SetFitClassifier"}:
        files = sklearn_files(model_dir) or loadable_files(model_dir)
        modules = modules.union(*map(modules_for, files))
    return modules - {"__main__"}


def _provides(path: Path, module: str) -> bool:
    if path.name.partition(".")[0] != module:
        return False
    if path.is_dir():
        return path.name == module and any(path.rglob("*.py"))
    return path.suffix in (".py", ".so")


def _scan(file: Path, dependencies: Dependencies, must_parse: bool) -> tuple[set[str], set[str]]:
    """The top-level modules that a file imports, and its strings that may be paths."""
    imported: set[str] = set()
    named: set[str] = set()
    try:
        tree = ast.parse(file.read_bytes(), file.name)
    except (SyntaxError, ValueError) as error:
        if must_parse:
            raise SetupError(
                f"Importing {file.name} failed: {type(error).__name__}: {error}"
            ) from None
        return imported, named  # The trial run reports it, if the handler imports it.
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            imported |= {alias.name.partition(".")[0] for alias in node.names}
        elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
            imported.add(node.module.partition(".")[0])
            dependencies.names |= {alias.name for alias in node.names}
            if (node.module, node.names[0].name) == ("surehand", "*"):
                used = (each.id for each in ast.walk(tree) if isinstance(each, ast.Name))
                dependencies.names.update(used)
        elif isinstance(node, ast.Attribute):
            dependencies.names.add(node.attr)
        named.update(_possible_paths(node))
    return imported, named


def _possible_paths(node: ast.AST) -> list[str]:
    """The strings that may be paths. A bare word counts only where a path is expected.

    For example, `item["data"]` does not refer to a folder named data.
    """
    if isinstance(node, ast.Constant):
        return [text for text in _texts([node]) if "." in text or "/" in text]
    if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Div):
        return _texts([node.right])
    if isinstance(node, ast.Call):
        function = getattr(node.func, "attr", None) or getattr(node.func, "id", "")
        return _texts(node.args) if _TAKES_A_PATH.search(function) else []
    return []


def _texts(nodes: Sequence[ast.AST]) -> list[str]:
    values = (node.value for node in nodes if isinstance(node, ast.Constant))
    return [value for value in values if isinstance(value, str) and len(value) < 256]


def missing_requirements(content: bytes) -> list[str]:
    """What pip would install for a requirements.txt. A path or URL is named by its last part."""
    missing = []
    for line in content.decode(json.detect_encoding(content), "replace").splitlines():
        text = line.partition(" #")[0].partition(" --")[0].strip(" \t\\")
        if not text or text.startswith(("#", "-")):
            continue
        try:
            wanted = Requirement(text)
            if wanted.marker and not wanted.marker.evaluate():
                continue
            version = metadata.version(wanted.name)
            if not wanted.specifier.contains(version, prereleases=True):
                missing.append(f"{wanted.name}{wanted.specifier} (not {version})")
        except metadata.PackageNotFoundError:
            missing.append(f"{wanted.name}{wanted.specifier}")
        except (ValueError, LookupError, RecursionError):
            missing.append(quote(text.partition("?")[0].rpartition("/")[2].rpartition("@")[2]))
    return missing
