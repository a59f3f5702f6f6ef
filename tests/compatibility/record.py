"""Records each release's public surface, and an archive that its own code packs.

To add a release, put its commit in `releases.py` and run this from the repository's root:

    PYTHONPATH=tests .venv/bin/python -m compatibility.record [COMMIT]

It needs git's history and Java. The tests need no history: they read `recorded/`.
"""

import io
import os
import shutil
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

import surehand
from support.servers import REPO, pack, stock_torchserve

from .releases import COMMITS, PROJECT, RECORDED


def record_in_child(commit):
    """Runs this module again, with the release's source ahead of the installed package."""
    source = subprocess.check_output(["git", "archive", commit, "src"], cwd=REPO)
    with tempfile.TemporaryDirectory() as folder, tarfile.open(fileobj=io.BytesIO(source)) as files:
        files.extractall(folder, filter="data")
        path = os.pathsep.join([f"{folder}/src", str(REPO / "tests")])
        environment = {**os.environ, "PYTHONPATH": path, "RELEASE_FOLDER": folder}
        subprocess.run([sys.executable, "-m", __spec__.name, commit], env=environment, check=True)


def record(commit, scratch):
    from .surface import commands, python, servers

    assert Path(surehand.__file__).is_relative_to(scratch), "this is not the release's code"
    target = RECORDED / commit
    target.mkdir(parents=True, exist_ok=True)

    def write(topic, facts):
        (target / f"{topic}.txt").write_text("".join(f"{each}\n" for each in dict.fromkeys(facts)))

    # With relative paths, what `pack` writes names no folder of this machine.
    shutil.copytree(PROJECT, scratch / "project")
    archive = scratch / pack("project", "dist", name="old", cwd=scratch)
    with tarfile.open(target / "packed.tar.xz", "w:xz") as packed:
        for name in ("config/config.properties", "model-store/old.mar"):
            content = (scratch / "dist" / name).read_bytes()
            member = tarfile.TarInfo(name)
            member.size = len(content)
            packed.addfile(member, io.BytesIO(content))

    write("api", python.api_facts())
    write("options", python.option_facts())
    write("settings", python.setting_facts())
    write("commands", commands.command_facts())
    write("check", commands.check_facts(scratch / "check"))
    with servers.built_in_server(archive, scratch / "store") as server:
        write("built-in-server", servers.built_in_facts(server))
    properties = (scratch / "dist/config/config.properties").read_text()
    with stock_torchserve(archive.parent, "old", properties) as server:
        write("torchserve", servers.torchserve_facts(server, "old"))


if __name__ == "__main__":
    for each in sys.argv[1:] or COMMITS:
        if "RELEASE_FOLDER" in os.environ:
            record(each, Path(os.environ["RELEASE_FOLDER"]))
        else:
            record_in_child(each)
