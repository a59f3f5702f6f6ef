"""An archive needs neither surehand nor a recent Python where it runs."""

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

AS_WORKER = """
import importlib, os, pathlib, sys
from ts.context import Context, RequestProcessor
from surehand_entry import handle

assert sys.version_info[:2] == (3, 9)
context = Context("model", os.getcwd(), {}, 1, None, "")
handle(None, context)
context.request_processor = [RequestProcessor({"explain": "False"})]
body = b'{"instances": ["a", 1], "parameters": {"times": "2"}}'
print(handle([{"body": body}], context)[0].decode())

import surehand
from surehand.core.schema.signature import Signature

for file in pathlib.Path("surehand").rglob("*.py"):
    try:
        module = importlib.import_module(".".join(file.with_suffix("").parts))
    except ModuleNotFoundError as error:
        assert error.name in ("numpy", "torch") and "models" in file.parts, error
        continue
    for name in set(surehand.__all__) & set(vars(module)) if "models" in file.parts else ():
        if hasattr(getattr(module, name), "predict") and name != "Handler":
            Signature(getattr(module, name))
"""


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


def test_the_worker_code_runs_on_python_3_9_with_only_the_standard_library(tmp_path):
    with zipfile.ZipFile(pack_repeat(tmp_path / "code")) as archive:
        archive.extractall(tmp_path / "root")
    (tmp_path / "root/ts").symlink_to(Path(ts.__file__).parent)
    result = surehand("-S", "-B", "-c", AS_WORKER, command=[python_3_9()], cwd=tmp_path / "root")
    assert result.returncode == 0, result.stdout
    assert '{"predictions":["aa","11"]}' in result.stdout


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
