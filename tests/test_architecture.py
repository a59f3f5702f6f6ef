"""The architecture page names only files and code that exist."""

import re

from support.servers import REPO

PAGE = (REPO / "docs/architecture.md").read_text()
SOURCE = REPO / "src/surehand"


def test_each_path_exists():
    paths = set(re.findall(r"`([\w/]+(?:/|\.py|\.md|/\w+\.yaml))`", PAGE))
    assert {"workers/pool.py", "tests/check/", "core/"} <= paths
    folders = SOURCE, REPO, SOURCE / "models/huggingface/decoding"
    assert {path for path in paths if not any((each / path).exists() for each in folders)} == set()


def test_each_class_exists():
    names = set(re.findall(r"`([A-Z][a-z]\w*)[`.]", PAGE))
    code = "".join(file.read_text() for file in SOURCE.rglob("*.py"))
    assert "WorkerPool" in names
    assert names - set(re.findall(r"^class (\w+)", code, re.MULTILINE)) == set()


def test_each_package_is_in_the_table():
    table = PAGE.partition("## The packages")[2].partition("\n## ")[0]
    packages = {f"{file.parent.name}/" for file in SOURCE.glob("*/__init__.py")}
    assert set(re.findall(r"`(\w+/)`", table)) == packages
