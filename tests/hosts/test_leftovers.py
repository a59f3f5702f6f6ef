"""What stays on the disk and in the process table after a kill, a full disk or a failed reload."""

import zipfile
from pathlib import Path

import psutil
import pytest
from check.samples import archive

from support.mounts import with_small_disk
from support.projects import ECHO, assert_plain_error, write_tree
from support.servers import SUREHAND, is_running, running, serve, surehand, wait_for

pytestmark = pytest.mark.slow

HANGS = """
import os, subprocess
from pathlib import Path
from surehand import Handler

class Hangs(Handler):
    def load(self, model_dir, device):
        child = subprocess.Popen(["sleep", "600"])
        Path(os.environ["LOADING"]).write_text(str(child.pid))
        child.wait()

    def predict(self, items):
        return items
"""
# Each takes a whole block. So they seem to fit on a disk of 2 MB, and fill it halfway through.
SMALL_FILES = dict.fromkeys(map(str, range(1000)), "x")


@pytest.fixture
def env(tmp_path, tmp_path_factory):
    (tmp_path / "loading").touch()
    # Its path is short, because tune makes a socket in it, whose path may have 107 bytes.
    return {"TMPDIR": str(tmp_path_factory.mktemp("tmp")), "LOADING": str(tmp_path / "loading")}


def hung_processes(server, env):
    """Wait until HANGS loads, and return its process and that one's child."""
    pid = server.wait_for(Path(env["LOADING"]).read_text, "the load")
    child = psutil.Process(int(pid))
    return [child.parent(), child]


def kill_and_see_all_end(server):
    family = server.descendants()
    server.process.kill()
    try:
        wait_for(lambda: not any(map(is_running, family)), "its processes to end", seconds=20)
    finally:
        for process in filter(is_running, family):
            process.kill()


def folders_in(env):
    return set(Path(env["TMPDIR"]).glob("surehand-*"))


def test_a_killed_servers_files_are_removed_by_the_next_and_a_running_ones_are_not(tmp_path, env):
    model = archive(tmp_path / "m.mar", handler=ECHO)
    with serve(model, env=env) as server:
        (unpacked,) = Path(env["TMPDIR"]).glob("*/*/archive")
        assert_plain_error(surehand("serve", "/no/such/model", "--port", 0, env=env))
        assert (unpacked / "handler.py").exists()
        kill_and_see_all_end(server)
    assert folders_in(env)
    assert_plain_error(surehand("serve", "/no/such/model", "--port", 0, env=env))
    assert not folders_in(env)


def test_a_killed_pack_leaves_no_trial_and_the_next_removes_its_files(tmp_path, env):
    project, out = write_tree(tmp_path / "code", {"handler.py": HANGS}), tmp_path / "out"
    arguments = ["pack", project, "--name", "m", "--out", out]
    with running([*SUREHAND, *arguments], env=env) as pack:
        hung_processes(pack, env)
        kill_and_see_all_end(pack)
    assert not (out / "model-store/m.mar").exists()
    assert surehand(*arguments, "--no-trial", env=env).returncode == 0
    assert not list(out.glob(".surehand-*"))
    assert not folders_in(env)


def test_a_killed_tune_leaves_no_worker_and_the_next_command_removes_its_files(tmp_path, env):
    project = write_tree(tmp_path / "code", {"handler.py": HANGS, "in.txt": "a\nb\n"})
    arguments = ["tune", project, "--samples", project / "in.txt", "--out", tmp_path / "out.yaml"]
    with running([*SUREHAND, *arguments], env=env) as tune:
        hung_processes(tune, env)
        kill_and_see_all_end(tune)
    assert folders_in(env)
    assert_plain_error(surehand("serve", "/no/such/model", "--port", 0, env=env))
    assert not folders_in(env)


def test_a_reload_that_hangs_is_ended_and_the_old_version_goes_on(tmp_path, env):
    model = archive(tmp_path / "m.mar", handler=ECHO)
    with serve(model, "--watch", "--timeout", "3", env=env) as server:
        archive(tmp_path / "new/m.mar", handler=HANGS).replace(model)
        hung = hung_processes(server, env)
        wait_for(lambda: not any(map(is_running, hung)), "the load to be ended", seconds=100)
        assert "so the old one goes on. The load had not ended after" in server.log
        assert server.predict(["a"]) == ["a"]


def test_an_archive_that_is_replaced_while_it_unpacks_leaves_no_folder(tmp_path, env):
    model = archive(tmp_path / "m.mar", handler=ECHO)
    slow = archive(tmp_path / "slow/m.mar", handler=ECHO)
    with zipfile.ZipFile(slow, "a") as file:
        for number in range(40_000):
            file.writestr(f"data/{number}/empty", b"")
    with serve(model, "--watch", env=env) as server:
        (scratch,) = folders_in(env)
        slow.replace(model)
        server.wait_for(lambda: any(scratch.glob("*/archive/data")), "the unpacking")
        archive(tmp_path / "next/m.mar", handler=ECHO).replace(model)
        server.wait_for(lambda: "Serving the new version" in server.log, "the next version")
        wait_for(lambda: len(list(scratch.glob("*/archive"))) == 1, "one folder", seconds=30)
        assert not any(scratch.glob("*/archive/data"))


def test_a_full_disk_at_a_reload_is_named_and_costs_the_running_model_nothing(tmp_path, env):
    model = archive(tmp_path / "m.mar", handler=ECHO)
    with serve(model, "--watch", command=with_small_disk(env["TMPDIR"], 2)) as server:
        disk = Path(f"/proc/{server.process.pid}/root{env['TMPDIR']}")
        for tries, files in enumerate([{"big": bytes(3 << 20)}, SMALL_FILES], 1):
            archive(tmp_path / "new/m.mar", handler=ECHO, files=files).replace(model)
            server.wait_for(lambda n=tries: server.log.count("old one goes on") == n, "a refusal")
            assert server.log.count("Point TMPDIR at a larger disk") == tries
            server.wait_for(lambda: len(list(disk.glob("*/*/archive"))) == 1, "its removal")
            assert server.predict(["a"]) == ["a"]


def test_a_full_disk_at_the_start_is_named(tmp_path, env):
    model = archive(tmp_path / "m.tar.gz", handler=ECHO, files=SMALL_FILES)
    result = surehand("serve", model, "--port", 0, command=with_small_disk(env["TMPDIR"], 2))
    assert_plain_error(result, "No space left", "Point TMPDIR")
