"""The examples in the README and the manual."""

import re
import shlex
import subprocess
import sys
from dataclasses import fields

import pytest
import typer

from support.servers import HOSTS, REPO, serve, surehand
from surehand.cli.main import app
from surehand.core import errors
from surehand.core.model_config import parse_model_config
from surehand.core.settings import Settings, check_settings

PAGES = [REPO / "README.md", *sorted((REPO / "docs").rglob("*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def pages_with(language):
    chosen = [page for page in PAGES if blocks(page, language)]
    return pytest.mark.parametrize("page", chosen, ids=lambda page: page.name)


def commands(page):
    lines = "".join(blocks(page, "sh")).replace("\\\n", " ").splitlines()
    return list(filter(None, (shlex.split(line, comments=True) for line in lines)))


@pages_with("python")
def test_python_examples_run(page, tmp_path):
    (tmp_path / "example.py").write_text("\n".join(blocks(page, "python")))
    result = surehand("-c", "import example", command=[sys.executable], cwd=tmp_path)
    assert result.returncode == 0, result.stdout


@pages_with("yaml")
def test_yaml_examples_are_valid_configs(page):
    for block in blocks(page, "yaml"):
        config = parse_model_config(block.encode(), page.name)
        is_manifest = "apiVersion" in config.torchserve  # tests/kubernetes runs those.
        assert config.chosen or config.options or is_manifest


@pages_with("sh")
def test_commands_and_their_flags_exist(page):
    for program, *arguments in commands(page):
        if program == "surehand":
            command = typer.main.get_command(app).commands[arguments[0]]
            assert command.make_context(arguments[0], arguments[1:]).params
        elif program == "make":
            assert surehand("-n", *arguments, command=["make"], cwd=REPO).returncode == 0


@pytest.mark.parametrize("host", HOSTS)
def test_the_readmes_handler_gives_every_answer_shown(tmp_path, host):
    (tmp_path / "words.py").write_text(blocks(PAGES[0], "python")[0])
    pack_line, serve_line = (line[1:] for line in commands(PAGES[0]) if "words" in " ".join(line))
    assert surehand(*pack_line, cwd=tmp_path).returncode == 0
    sessions = "".join(block for page in PAGES for block in blocks(page, "console"))
    exchanges = re.findall(r"^\$ (curl \S+/words\b.*)\n(.*)$", sessions, re.MULTILINE)
    assert len(exchanges) >= 4
    with serve(*serve_line[1:], host=host, cwd=tmp_path) as server:
        for line, shown in exchanges:
            curl = shlex.split(line.replace("localhost:8080", server.url))
            assert (
                subprocess.run(
                    [*curl, "-s", "--noproxy", "*"], capture_output=True, text=True
                ).stdout
                == shown
            )


def test_the_settings_table_has_every_setting_and_its_default():
    rows = re.findall(
        r"^\| `(\w+)` \| (\S+) \|", (REPO / "docs/reference/settings.md").read_text(), re.MULTILINE
    )
    assert check_settings(dict(rows), "docs") == {
        each.name: each.default for each in fields(Settings)
    }


def test_the_error_table_has_every_code():
    rows = re.findall(
        r"^\| (\d+) \| `(\w+)`", (REPO / "docs/reference/requests.md").read_text(), re.MULTILINE
    )
    kinds = [each for each in vars(errors).values() if hasattr(each, "code")]
    assert set(rows) == {(str(each.status), each.code) for each in kinds}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        linked = page.parent / target if target else page
        assert linked.exists()
        headings = re.findall(r"^#+ (.*)", linked.read_text(), re.MULTILINE) if anchor else [""]
        assert anchor in [
            re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings
        ]
