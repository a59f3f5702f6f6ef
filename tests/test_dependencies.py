"""pyproject.toml declares every package that the source imports."""

import ast
import sys
from importlib import metadata

import tomllib
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from support.servers import REPO


def imported_packages():
    for file in (REPO / "src").rglob("*.py"):
        for node in ast.walk(ast.parse(file.read_bytes())):
            if isinstance(node, ast.Import):
                yield from (alias.name.partition(".")[0] for alias in node.names)
            elif isinstance(node, ast.ImportFrom) and not node.level:
                yield node.module.partition(".")[0]


def test_every_imported_package_is_declared():
    project = tomllib.loads((REPO / "pyproject.toml").read_text())["project"]
    extras = (line for lines in project["optional-dependencies"].values() for line in lines)
    declared = {
        canonicalize_name(Requirement(each).name) for each in [*project["dependencies"], *extras]
    }
    imported = set(imported_packages()) - sys.stdlib_module_names - {"surehand"}
    assert {"uvicorn", "torch"} <= imported
    providers = metadata.packages_distributions()
    undeclared = {
        name
        for name in imported
        if not declared & set(map(canonicalize_name, providers.get(name, [name])))
    }
    assert undeclared == set()
