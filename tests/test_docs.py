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

README = REPO / "README.md"
PAGES = [README, *sorted((REPO / "docs").rglob("*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def each_page_with(find):
    """Parametrize over the pages in which `find` finds something. There must be some."""
    chosen = [page for page in PAGES if find(page)]
    assert chosen
    return pytest.mark.parametrize("page", chosen, ids=lambda page: page.name)


def commands(page):
    """The page's `surehand` and `make` commands, without variables, pipes or redirections."""
    text = "".join(blocks(page, "(?:sh|bash)")).replace("\\\n", " ")
    lines = re.findall(r"^(?:\w+=\S+ )*((?:surehand|make) [^|>\n]*)", text, re.MULTILINE)
    return [shlex.split(line, comments=True) for line in lines]


def links(page):
    """Each link within the repository, as the file that it leads to and its anchor, if any."""
    found = re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text())
    return [((page.parent / path).resolve() if path else page, anchor) for path, anchor in found]


def anchors(page):
    prose = re.sub(r"(?ms)^```.*?^```", "", page.read_text())
    headings = re.findall(r"^#+ (.*)", prose, re.MULTILINE)
    return [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings]


@each_page_with(lambda page: blocks(page, "python"))
def test_python_examples_run(page, tmp_path):
    (tmp_path / "example.py").write_text("\n".join(blocks(page, "python")))
    result = surehand("-c", "import example", command=[sys.executable], cwd=tmp_path)
    assert result.returncode == 0, result.stdout


@each_page_with(lambda page: blocks(page, "yaml"))
def test_yaml_examples_are_valid_configs(page):
    for block in blocks(page, "yaml"):
        config = parse_model_config(block.encode(), page.name)
        is_manifest = "apiVersion" in config.torchserve  # tests/kubernetes runs those.
        assert config.chosen or config.options or is_manifest


@each_page_with(commands)
def test_commands_and_their_flags_exist(page):
    for program, *arguments in commands(page):
        if program == "surehand":
            command = typer.main.get_command(app).commands[arguments[0]]
            assert command.make_context(arguments[0], arguments[1:]).params
        else:
            assert surehand("-n", *arguments, command=["make"], cwd=REPO).returncode == 0


@pytest.mark.parametrize("host", HOSTS)
def test_the_readmes_handler_gives_every_answer_shown(tmp_path, host):
    (tmp_path / "words").mkdir()
    (tmp_path / "words/words.py").write_text(blocks(README, "python")[0])
    pack_line, serve_line = (line[1:] for line in commands(README) if "words" in " ".join(line))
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
    assert rows
    assert set(rows) == {(str(each.status), each.code) for each in kinds}


@each_page_with(links)
def test_links_lead_somewhere(page):
    for file, anchor in links(page):
        assert file.exists()
        assert not anchor or anchor in anchors(file)


def test_the_readme_links_to_every_page():
    linked = {file for file, _ in links(README) if file.suffix == ".md"}
    assert linked == {page.resolve() for page in PAGES if page != README}
