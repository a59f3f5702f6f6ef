"""Each release's public surface is still there. `record.py` says how to record a new release."""

import re

import pytest

import surehand
from support.servers import pack, stock_torchserve

from .releases import PROJECT, assert_kept
from .surface import commands, python, servers


@pytest.mark.parametrize(
    ("topic", "observe"),
    [
        ("api", python.api_facts),
        ("options", python.option_facts),
        ("settings", python.setting_facts),
        ("commands", commands.command_facts),
    ],
)
def test_names_signatures_settings_and_flags(commit, topic, observe):
    assert_kept(commit, topic, observe())


def test_the_codes_and_json_of_check(commit, tmp_path):
    assert_kept(commit, "check", commands.check_facts(tmp_path))


def test_the_built_in_server_with_the_old_archive(commit, old_archive, tmp_path):
    with servers.built_in_server(old_archive, tmp_path / "store") as server:
        assert_kept(commit, "built-in-server", servers.built_in_facts(server))
        (module,) = server.wait_for(lambda: _which_surehand(server), "the new worker")
        assert module == surehand.__file__


def test_stock_torchserve_with_an_old_and_a_new_archive(commit, old_archive):
    """Today's `pack` adds a model to the old folder, and must know its config to be unedited."""
    dist = old_archive.parents[1]
    pack(PROJECT, dist, "--no-trial", name="new")
    assert [path.name for path in (dist / "config").iterdir()] == ["config.properties"]
    properties = (dist / "config/config.properties").read_text()
    with stock_torchserve(old_archive.parent, "old", properties) as server:
        for server.name in ("old", "new"):
            (module,) = server.wait_for(lambda: _which_surehand(server), server.name)
            assert re.search(r"/models/\w+/surehand/__init__.py$", module), "not the carried copy"
            # TorchServe may drop a metric's first value while two workers load, and the
            # release's code sends this one only once.
            racy = "surehand_loads_total" if server.name == "old" else None
            assert_kept(commit, "torchserve", servers.torchserve_facts(server, server.name), racy)


def _which_surehand(server):
    return server.v1(["which surehand"]).json().get("predictions")
