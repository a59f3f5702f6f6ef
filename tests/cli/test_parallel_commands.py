"""Commands that write the same files at the same time, or are killed while they do."""

import json
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor

import javaproperties
import pytest
from check.samples import check, config

from support.projects import ECHO, assert_plain_error, write_tree
from support.servers import SUREHAND, at_once, pack, surehand, wait_for
from surehand.check import linter
from surehand.cli.new import new
from surehand.core.errors import SetupError

# A trial waits for the others to start, so every pack has read the folder before any writes to it.
WAITS = f"""{ECHO}
    def load(self, model_dir, device):
        import os, pathlib, time
        started = pathlib.Path(os.environ["STARTED"])
        (started / str(os.getpid())).touch()
        deadline = time.monotonic() + 120
        while len(os.listdir(started)) < int(os.environ["TRIALS"]):
            assert time.monotonic() < deadline
            time.sleep(0.05)
"""


@pytest.fixture
def handler(tmp_path, monkeypatch):
    (tmp_path / "started").mkdir()
    monkeypatch.setenv("STARTED", str(tmp_path / "started"))
    return write_tree(tmp_path / "project", {"handler.py": WAITS})


def tree(folder):
    return {str(path.relative_to(folder)) for path in folder.rglob("*")}


@pytest.mark.slow
def test_parallel_packs_all_reach_the_config_and_one_version_is_taken_once(handler, tmp_path):
    out = tmp_path / "dist"

    def run(model):
        flags = ["--name", model[0], "--version", model[1], "--out", out]
        return surehand("pack", handler, *flags, env={"TRIALS": "5"})

    models = ["a1", "b1", "d1", "d1", "d2"]
    (refused,) = (result for result in at_once(run, models) if result.returncode)
    assert_plain_error(refused, ".mar exists", "--force")
    properties = javaproperties.loads((out / "config/config.properties").read_bytes())
    loaded = json.loads(properties["model_snapshot"])["models"]
    assert {name + version for name in loaded for version in loaded[name]} == set(models)
    entries = (entry for versions in loaded.values() for entry in versions.values())
    archives = {f"model-store/{entry['marName']}" for entry in entries}
    assert len(archives) == 4
    assert tree(out) == {"config", "config/config.properties", "model-store", *archives}


@pytest.mark.slow
def test_a_killed_pack_leaves_nothing_that_is_served_or_piles_up(handler, tmp_path, monkeypatch):
    out = tmp_path / "dist"
    monkeypatch.setenv("TRIALS", "2")
    with subprocess.Popen([*SUREHAND, "pack", handler, "--name", "a", "--out", out]) as process:
        wait_for(lambda: tree(tmp_path / "started"), "the trial")
        process.send_signal(signal.SIGKILL)
    assert_plain_error(surehand("config", "--model-store", out), "not a folder of archives")
    write_tree(out, {"config/.surehand.draft": "half of a conf"})
    pack(handler, out, name="b")
    assert tree(out) == {"config", "config/config.properties", "model-store", "model-store/b.mar"}


def test_fix_does_not_undo_a_change_made_while_it_checks(tmp_path, monkeypatch):
    path, lint = config(tmp_path, "io_ratio=5 \n"), linter.lint

    def lint_during_a_change(context):
        path.write_text("io_ratio=6\n")
        return lint(context)

    monkeypatch.setattr(linter, "lint", lint_during_a_change)
    with pytest.raises(SetupError, match="changed while it was checked"):
        check(path, fix=True)
    assert path.read_text() == "io_ratio=6\n"


def test_one_of_several_new_commands_gets_the_folder(tmp_path):
    with ThreadPoolExecutor(8) as pool:
        for folder in (tmp_path / f"project{number}" for number in range(10)):
            errors = [each.exception() for each in [pool.submit(new, folder) for _ in range(8)]]
            assert sum("exists. Choose another name" in str(each) for each in errors) == 7
            assert tree(folder) == {"handler.py", "model-config.yaml", "test_handler.py"}
