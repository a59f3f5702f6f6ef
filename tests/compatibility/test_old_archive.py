"""Today's commands take the archive and the config files that each release wrote."""

import json
import signal
import subprocess
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import yaml

import surehand as package
from support.servers import pack, serve, surehand
from surehand.testing import Client, RequestError

from .surface.commands import check


def member(archive, name):
    with zipfile.ZipFile(archive) as files:
        return files.read(name)


def test_serve_on_torchserve_speaks_to_the_carried_copy(old_archive, tmp_path):
    """Both the settings and the order to stop reach the old code through the run folder."""
    flags, held = ("--workers", 2, "--set", "handler.prefix=#"), tmp_path / "held"
    with ThreadPoolExecutor() as threads, serve(old_archive, *flags, host="torchserve") as server:
        assert server.predict(["a"]) == ["#A!"]
        assert server.predict(["which surehand"]) != [package.__file__]
        assert server.v1(["a"] * 5).json()["code"] == "too_large"

        answer = threads.submit(server.predict, ["b"], hold=str(held))
        server.wait_for(held.exists, "a request to hold one worker")
        server.process.send_signal(signal.SIGTERM)
        server.wait_for(lambda: server.v1(["c"]).json().get("code") == "not_ready", "a refusal")
        with pytest.raises(subprocess.TimeoutExpired):
            server.process.wait(1.5)
        held.unlink()
        assert answer.result() == ["#B!"]
        assert server.process.wait(60) == 0


def test_check_finds_no_fault_in_the_old_folder(old_archive):
    status, report = check(old_archive.parents[1])
    assert (status, report["findings"]) == (0, [])
    packed = yaml.safe_load(member(old_archive, "model-config.yaml"))
    assert [(model["name"], model["batchSize"]) for model in report["models"]] == [
        ("old", packed["batchSize"])
    ]


def test_config_knows_the_old_archive_and_which_keys_pack_derived(old_archive):
    def config(profile):
        flags = ("--yaml", "--profile", profile, "--cores", 8, "--gpus", 0, "--memory", "16GB")
        result = surehand("config", "--model-store", old_archive.parent, *flags)
        assert result.returncode == 0, result.stdout
        return yaml.safe_load(result.stdout)

    packed = yaml.safe_load(member(old_archive, "model-config.yaml"))
    usual, tuned = config("cpu"), config("throughput")
    assert usual["batchSize"] == packed["batchSize"] > 1
    assert (usual["surehand"]["max_items"], usual["handler"]) == (4, {"prefix": ">"})
    # A key that the user had written would be left as it is.
    assert tuned["minWorkers"] > packed["minWorkers"]


def test_the_old_archive_is_packed_again_with_todays_code(old_archive, tmp_path):
    again = pack(old_archive, tmp_path / "again", "--set", "timeout=2000")
    old, new = (yaml.safe_load(member(each, "model-config.yaml")) for each in (old_archive, again))
    assert new["surehand"] == {**old["surehand"], "timeout": 2000}
    assert new["handler"] == old["handler"]
    assert new["responseTimeout"] > 2000 > old["responseTimeout"]
    assert json.loads(member(again, "surehand.json"))["format"] == 1
    assert member(again, "surehand/__init__.py") == Path(package.__file__).read_bytes()


def test_the_old_model_config_opens_by_itself(old_archive, tmp_path):
    class Options(package.Handler):
        def predict(self, names):
            return [self.options[name] for name in names]

    config = tmp_path / "model-config.yaml"
    config.write_bytes(member(old_archive, "model-config.yaml"))
    client = Client(Options, config=config)
    assert client.predict(["prefix"]) == [">"]
    with pytest.raises(RequestError) as refused:
        client.predict(["prefix"] * 5)
    assert refused.value.code == "too_large"
    assert check(config)[1]["findings"] == []
