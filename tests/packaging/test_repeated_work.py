"""Work that is slow on a large config is counted here, and timed in benchmarks/pack_scaling.py."""

from unittest.mock import Mock

import yaml
from check.samples import check
from typer.testing import CliRunner

from support.projects import ECHO, write_tree
from surehand.check.rules import model_yaml
from surehand.cli.main import app
from surehand.torchserve_files.archive import open_for_serving


def test_each_command_parses_each_config_once(tmp_path, monkeypatch):
    project = write_tree(tmp_path / "p", {"handler.py": ECHO, "model-config.yaml": "batchSize: 2"})
    monkeypatch.setattr(yaml, "compose", compose := Mock(wraps=yaml.compose))

    def parses(*arguments):
        compose.reset_mock()
        assert CliRunner().invoke(app, list(map(str, arguments))).exit_code == 0
        return compose.call_count

    flags = ["--out", tmp_path / "out", "--no-trial"]
    assert parses("pack", project, "--name", "a", *flags) == 2  # The source's and the archive's.
    assert parses("pack", project, "--name", "b", *flags) == 3
    assert parses("config", "--model-store", tmp_path / "out", "--profile", "cpu") == 2
    compose.reset_mock()
    assert open_for_serving(tmp_path / "out/model-store/a.mar").config.torchserve["batchSize"] == 2
    assert compose.call_count == 1


def test_check_compares_each_key_once(tmp_path, monkeypatch):
    monkeypatch.setattr(model_yaml, "same_name", same_name := Mock(wraps=model_yaml.same_name))
    text = "".join(f"batch{'_' * number}size: 1\n" for number in range(50))
    assert len(check(write_tree(tmp_path, {"c.yaml": text}) / "c.yaml").findings) == 50
    assert same_name.call_count == 50
