"""An archive needs neither surehand nor a recent Python where it runs."""

import ast
import os
import shutil
import subprocess
import sys
import sysconfig
import venv
import zipfile
from pathlib import Path

import pytest
import ts

from support.projects import write_tree
from support.servers import REPO, pack, stock_torchserve, surehand

HANDLER = """
from __future__ import annotations
from surehand import Handler

class Repeat(Handler):
    examples = ["a"]

    def predict(self, texts: list[str | int], times: int | None = None) -> list[str]:
        return [str(text) * (times or 1) for text in texts]
"""

CARRIED = {"__init__.py", "client.py", "handler.py", "metrics.py", "adapters", "core", "models"}
PYTHON_3_9_WORKER = Path(__file__).with_name("python_3_9_worker.py")


def pack_repeat(folder, *flags, more=None):
    write_tree(folder, {"repeat.py": HANDLER, **(more or {})})
    return pack(folder / "repeat.py", folder / "out", *flags)


def python_3_9():
    candidates = [shutil.which("python3.9"), REPO / ".venv-python3.9/bin/python"]
    for candidate in filter(
        None, [*candidates, *Path.home().glob(".pyenv/versions/3.9*/bin/python")]
    ):
        if Path(candidate).exists() and not surehand("-V", command=[candidate]).returncode:
            return candidate
    assert not os.environ.get("CI"), "CI must provide Python 3.9"
    return pytest.skip("needs Python 3.9")


@pytest.fixture(scope="module")
def unpacked(tmp_path_factory):
    folder = tmp_path_factory.mktemp("carried")
    with zipfile.ZipFile(pack_repeat(folder / "code")) as archive:
        archive.extractall(folder / "root")
    return folder / "root"


def modules_in(root):
    files = {file.relative_to(root): file for file in (root / "surehand").rglob("*.py")}
    return {
        ".".join(inside.with_suffix("").parts).removesuffix(".__init__"): file
        for inside, file in files.items()
    }


def imported_by(file):
    """Every module that a file names in an import, in functions too."""
    for node in ast.walk(ast.parse(file.read_bytes())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield node.module
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_an_archive_carries_the_allowed_packages_whole_and_nothing_else(unpacked):
    assert {path.name for path in (unpacked / "surehand").iterdir()} == CARRIED
    package = REPO / "src/surehand"
    assert set(modules_in(unpacked)) == {
        name
        for name, file in modules_in(package.parent).items()
        if file.relative_to(package).parts[0] in CARRIED
    }


def test_carried_code_imports_no_module_that_is_left_behind(unpacked):
    carried = modules_in(unpacked)
    left_behind = set(modules_in(REPO / "src")) - set(carried)
    outside = {
        (name, imported)
        for name, file in carried.items()
        for imported in left_behind.intersection(imported_by(file))
    }
    assert outside == {("surehand", "surehand.server.kserve_model")}  # It is imported lazily.


def test_every_carried_module_imports_on_python_3_9(unpacked, tmp_path):
    root = shutil.copytree(unpacked, tmp_path / "root")
    (root / "ts").symlink_to(Path(ts.__file__).parent)
    shutil.copy(PYTHON_3_9_WORKER, root)
    modules = sorted(modules_in(root))
    arguments = ["-S", "-B", PYTHON_3_9_WORKER.name, *modules]
    result = surehand(*arguments, command=[python_3_9()], cwd=root)
    assert result.returncode == 0, result.stdout
    assert '{"predictions":["aa","11"]}' in result.stdout
    assert len(modules) > 50
    assert f"Imported {len(modules)} modules." in result.stdout


def test_the_trial_runs_the_copy_that_the_archive_carries(tmp_path):
    code = HANDLER + (
        "\n    def load(self, model_dir, device):\n"
        "        import surehand\n"
        "        assert surehand.__file__ == str(model_dir.parent / 'surehand/__init__.py')\n"
    )
    handler = write_tree(tmp_path, {"repeat.py": code}) / "repeat.py"
    result = surehand("pack", handler, "--name", "a", "--out", tmp_path / "out")
    assert "Repeat answered 1 of 1 examples" in result.stdout


def python_without_surehand(folder):
    venv.create(folder, symlinks=True)
    packages = next(folder.glob("lib/*/site-packages"))
    for entry in Path(sysconfig.get_path("purelib")).iterdir():
        if "surehand" not in entry.name:
            (packages / entry.name).symlink_to(entry)
    python = folder / "bin/python"
    assert (
        "No module named 'surehand'" in surehand("-c", "import surehand", command=[python]).stdout
    )
    return python


def test_the_archive_runs_on_a_torchserve_that_has_no_surehand(tmp_path):
    archive, python = pack_repeat(tmp_path / "code"), python_without_surehand(tmp_path / "venv")
    properties = (archive.parents[1] / "config/config.properties").read_text()
    with stock_torchserve(archive.parent, "model", properties, python) as server:
        assert server.predict(["a"], times=3) == ["aaa"]
        assert server.descendants()[-1].cmdline()[0] == str(python)


@pytest.mark.slow
def test_requirements_are_installed_when_asked_and_torch_is_not_fetched_again(tmp_path):
    code = HANDLER + (
        "\n    def postprocess(self, answer):\n"
        "        import torch, opt_einsum_fx\n"
        "        return [torch.__file__, opt_einsum_fx.__file__]\n"
    )
    more = {"repeat.py": code, "requirements.txt": "torch\nopt-einsum-fx==0.1.4\n"}
    archive = pack_repeat(tmp_path, "--install-requirements", "--no-trial", more=more)
    properties = (archive.parents[1] / "config/config.properties").read_text()
    with stock_torchserve(archive.parent, "model", properties) as server:
        ((torch_file, added_file),) = server.predict(["a"])
    assert torch_file.startswith(sys.prefix)
    assert not added_file.startswith(sys.prefix)


def test_each_handler_has_a_recipe_in_plain_archiver_terms(tmp_path):
    names = [file.stem for file in (REPO / "handlers").glob("*.py")]
    model = write_tree(tmp_path / "a model", {"sub/weights.bin": ""})
    archiver = Path(sys.executable).with_name("torch-model-archiver")
    targets = [f"{name}.mar" for name in names]
    variables = [f"MODEL_DIR={model}", f"OUT={tmp_path}", f"ARCHIVER={archiver}"]
    subprocess.run(["make", "-sB", "-C", REPO / "archives", *targets, *variables], check=True)
    assert "sentiment" in names
    for name in names:
        with zipfile.ZipFile(tmp_path / f"{name}.mar") as archive:
            assert {f"{name}.py", "sub/weights.bin", "model-config.yaml"} < set(archive.namelist())
