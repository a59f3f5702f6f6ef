"""Commands whose standard output or error cannot be written."""

import os
import subprocess

import pytest

from support.projects import ECHO, write_tree
from support.servers import SUREHAND, surehand


def redirected(redirection, *arguments, **how):
    shell = ["sh", "-c", f'exec "$@" {redirection}', "sh", *SUREHAND]
    return surehand(*arguments, command=shell, **how)


def into_closed_pipe(*arguments):
    read_end, write_end = os.pipe()
    os.close(read_end)
    with os.fdopen(write_end) as pipe:
        return subprocess.run([*SUREHAND, *arguments], stdout=pipe, stderr=pipe).returncode


@pytest.mark.slow
def test_pack_finishes_after_its_reader_has_gone(tmp_path):
    write_tree(tmp_path, {"model/handler.py": f"print('imported', flush=True)\n{ECHO}"})
    handler = tmp_path / "model/handler.py"
    assert into_closed_pipe("pack", handler, "--name", "m", "--out", tmp_path / "out") == 0
    assert (tmp_path / "out/model-store/m.mar").exists()


def test_check_keeps_its_exit_status_after_its_reader_has_gone(tmp_path):
    config = write_tree(tmp_path, {"model-config.yaml": "minWorkers: 1\nmaxWorkers: 1\n"})
    assert into_closed_pipe("check", config / "model-config.yaml") == 0


def test_output_that_is_lost_to_a_full_disk_is_an_error():
    result = redirected(">/dev/full", "config", "--yaml", "--profile=cpu")
    assert result.returncode == 1
    assert result.stdout.endswith("its output could not be written: No space left on device.\n")


def test_a_command_runs_with_its_streams_closed():
    assert redirected("<&- >&- 2>&-", "config", "--yaml", "--profile=cpu").returncode == 0


def test_text_that_the_terminal_cannot_show_is_escaped(tmp_path):
    result = surehand("new", tmp_path / "é" / "model", env={"PYTHONIOENCODING": "ascii"})
    assert result.returncode == 0, result.stdout
    assert r"\xe9" in result.stdout
