"""The log lines of a handler's own modules, in a process that is set up as a worker is."""

import re
import sys

import pytest

from support.projects import write_tree
from support.servers import surehand

MODULE = """
import logging
log = logging.getLogger(__name__)

def speak():
    log.debug("debug of %s", __name__)
    log.info("info of %s", __name__)
"""
WORKER = """
import asyncio, logging, sys, yaml
from surehand.core.logs import log_to_stderr
import early
{before}
log_to_stderr({log_format!r}, {level!r})
import handler, helpers.text
{after}
for module in (early, handler, helpers.text):
    module.speak()
for library in ("asyncio", "yaml"):
    logging.getLogger(library).debug("noise")
"""
MODULES = ["early", "handler", "helpers.text"]


def logged(folder, before="", after="", log_format="text", level="info"):
    write_tree(folder, {f"{name.replace('.', '/')}.py": MODULE for name in MODULES})
    program = WORKER.format(before=before, after=after, log_format=log_format, level=level)
    result = surehand("-c", program, command=[sys.executable], cwd=folder)
    assert result.returncode == 0, result.stdout
    return result.stdout.splitlines()


@pytest.mark.parametrize(
    "setup",
    [
        {},
        {"before": "logging.basicConfig(stream=sys.stdout, level='INFO')"},  # As TorchServe does
        {"after": "logging.basicConfig(level='INFO')"},
        {"after": "logging.basicConfig(level='INFO', force=True)"},
    ],
)
def test_each_line_is_written_once_in_the_servers_format(tmp_path, setup):
    lines = [re.sub(r"^\S+ \S+ |\[\d+\]", "", line) for line in logged(tmp_path, **setup)]
    assert lines == [f"{name} INFO info of {name}" for name in MODULES]


@pytest.mark.parametrize("log_format", ["text", "json"])
@pytest.mark.parametrize(("level", "count"), [("debug", 6), ("warning", 0)])
def test_the_servers_level_applies_to_no_library(tmp_path, log_format, level, count):
    assert len(logged(tmp_path, log_format=log_format, level=level)) == count


def test_a_handlers_own_log_file_and_console_handler_keep_working(tmp_path):
    own = "logging.basicConfig(filename='own.log'); handler.log.addHandler(logging.StreamHandler())"
    lines = logged(tmp_path, after=own)
    assert (len(lines), lines[1]) == (3, "info of handler")
    assert (tmp_path / "own.log").read_text().count("info of") == 3


def test_a_handlers_own_level_still_fills_its_file(tmp_path):
    lines = logged(tmp_path, after="logging.basicConfig(filename='own.log', level='DEBUG')")
    assert (len(lines), (tmp_path / "own.log").read_text().count("debug of")) == (3, 3)


def test_a_program_may_have_wrapped_its_output_again(tmp_path):
    again = "import io; sys.stdout = io.TextIOWrapper(sys.stdout.detach())"
    assert len(logged(tmp_path, before=again)) == 3
