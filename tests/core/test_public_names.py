import ast
from pathlib import Path

import surehand


def test_type_checkers_see_each_public_name_where_it_is_imported_from():
    imports = {
        alias.asname: node.module
        for node in ast.walk(ast.parse(Path(surehand.__file__).read_text()))
        if isinstance(node, ast.ImportFrom) and node.module.startswith("surehand.")
        for alias in node.names
    }
    assert "Handler" in imports
    assert imports == {name: f"surehand.{module}" for name, module in surehand._MODULES.items()}
