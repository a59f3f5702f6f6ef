import os
import signal
import subprocess
import sys
import tempfile

import pytest

from support.projects import write_tree
from surehand.core.scratch import scratch_folder

KILLED = """
import os, sys
from pathlib import Path
from surehand.core.scratch import scratch_folder

with scratch_folder(*map(Path, sys.argv[1:])) as folder:
    (folder / "model").mkdir()
    (folder / "model/weights").write_text("1")
    print(folder.name, end="", flush=True)
    os.kill(os.getpid(), 9)
"""


def abandon(*parent):
    """Return the name of a folder whose owner was killed."""
    result = subprocess.run([sys.executable, "-c", KILLED, *parent], capture_output=True, text=True)
    assert result.returncode == -signal.SIGKILL, result.stderr
    return result.stdout


def test_a_killed_owners_folder_is_removed_and_a_living_ones_is_not(tmp_path):
    with scratch_folder(tmp_path) as living:
        (living / "kept").touch()
        abandoned = tmp_path / abandon(tmp_path)
        assert (abandoned / "model/weights").exists()
        with scratch_folder(tmp_path):
            assert not abandoned.exists()
        assert (living / "kept").exists()
    assert not any(tmp_path.iterdir())


def test_tmpdir_is_swept_even_if_tempfile_passes_over_it(tmp_path, tmp_path_factory, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path_factory.mktemp("fallback")))
    assert (tmp_path / abandon() / "model").exists()
    with scratch_folder():
        assert not any(tmp_path.iterdir())


def test_no_link_is_followed_and_a_similar_name_is_not_enough(tmp_path):
    parent = write_tree(tmp_path / "parent", {".surehand-notes/mine": ""})
    outside = write_tree(tmp_path / "outside", {"mine": ""})
    linked = outside / abandon(outside)
    (parent / ".surehand-link").symlink_to(linked)
    (parent / abandon(parent) / "link").symlink_to(outside)
    with scratch_folder(parent):
        pass
    assert {each.name for each in parent.iterdir()} == {".surehand-link", ".surehand-notes"}
    for kept in (parent / ".surehand-notes/mine", outside / "mine", linked / "model/weights"):
        assert kept.exists()


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a folder to another user")
def test_another_users_folder_stays(tmp_path):
    theirs = tmp_path / abandon(tmp_path)
    os.chown(theirs, 65534, 65534)
    with scratch_folder(tmp_path):
        assert (theirs / "model/weights").exists()
