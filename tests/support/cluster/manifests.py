"""What `surehand manifest` prints, without the cost of a process."""

import re
import shlex

import typer
import yaml
from typer.testing import CliRunner

from support.servers import REPO
from surehand.cli.manifest import manifest

PLUGINS = REPO / "plugins"
NEWS = ("s3://models/news", "--name", "news")
EXAMPLES = {
    file: shlex.split(arguments)
    for file, arguments in re.findall(
        r"^\| `(\S+)` \| `(.*)` \|$", (PLUGINS / "README.md").read_text(), re.MULTILINE
    )
}
_GUIDE = (REPO / "docs/guides/from-kserve-runtime.md").read_text()
TAKEN_OVER = yaml.safe_load(re.findall(r"(?s)```yaml\n(.*?)```", _GUIDE)[0])
"""The manual's TorchServe service, with its one line changed."""
# Words that one YAML reader or another takes for something else.
TREACHEROUS = ("y", "n", "no", "on", "null", "1e3", "0o7", "0x1f", "007", "1.5", "2026-01-01")

_app = typer.Typer(add_completion=False)
_app.command()(manifest)


def attempt(*arguments):
    return CliRunner().invoke(_app, list(arguments), catch_exceptions=False)


def run(*arguments):
    result = attempt(*arguments)
    assert result.exit_code == 0, result.output
    return result


def printed(*arguments):
    return run(*arguments).stdout


def document(*arguments):
    return yaml.safe_load(printed(*arguments))


def predictor(*flags):
    return document(*NEWS, *flags)["spec"]["predictor"]


def variables(container):
    return {each["name"]: each.get("value") for each in container.get("env", [])}


def expanded(argument):
    """As a kubelet reads it, where every variable has a value."""
    return re.sub(r"\$\$|\$\([^)]*\)", lambda m: "$" if m[0] == "$$" else "VALUE", argument)
