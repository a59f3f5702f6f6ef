"""The files in config/, and other output of the generator, on the real TorchServe."""

import json
import re
import shlex
import shutil
import subprocess
import sys

import javaproperties
import pytest
import yaml
from check.samples import QUICK_JVM

from support.projects import ECHO, write_tree
from support.servers import (
    REPO,
    at_once,
    describe,
    plain_archive,
    serve,
    stock_torchserve,
    surehand,
)
from surehand.core.devices.resources import usable_cores
from surehand.torchserve_files.generator.profiles import Profile

PROFILES = [each.value for each in Profile]
REPORTED = (
    "minWorkers",
    "maxWorkers",
    "batchSize",
    "maxBatchDelay",
    "responseTimeout",
    "startupTimeout",
)
FIRST_ONLY = "def handle(data, context):\n    return data and [data[0]['body']]\n"


def template(profile, name):
    return (REPO / "config" / profile / name).read_text()


def assert_runs_as_stated(server, name, stated, queue):
    server.name = name
    server.wait_for(
        lambda: (
            [each["status"] for each in describe(server)["workers"]]
            == ["READY"] * stated["minWorkers"]
        ),
        "every worker",
    )
    model = describe(server)
    assert {key: model[key] for key in REPORTED} == {key: stated[key] for key in REPORTED}
    assert model["jobQueueStatus"]["remainingCapacity"] == queue


@pytest.fixture(autouse=True)
def _quick_jvm(monkeypatch):
    monkeypatch.setenv("JAVA_TOOL_OPTIONS", QUICK_JVM)


@pytest.mark.parametrize("profile", PROFILES)
def test_the_templates_are_what_the_command_prints(config, packed, monkeypatch, profile):
    monkeypatch.chdir(packed.parents[1])
    flags = ["--profile", profile, "--model-size", "400MB", "--gpus", 2 * (profile == "gpu")]
    remedy = "run python config/regenerate.py"
    assert config(*flags, "--model-store", ".") == template(profile, "config.properties"), remedy
    assert config(*flags, "--yaml") == template(profile, "model-config.yaml"), remedy


def test_the_script_writes_those_templates(tmp_path):
    script = shutil.copy(REPO / "config/regenerate.py", tmp_path)
    assert surehand(script, command=[sys.executable]).returncode == 0
    written = {path.relative_to(tmp_path): path.read_text() for path in tmp_path.glob("*/*")}
    kept = REPO / "config"
    assert len(written) == 2 * len(PROFILES)
    assert written == {path.relative_to(kept): path.read_text() for path in kept.glob("*/*")}


@pytest.mark.slow
@pytest.mark.parametrize("profile", PROFILES)
def test_each_properties_template_boots_and_its_workers_divide_the_cores(packed, profile):
    """The archive's own YAML says one worker, whatever the template starts."""
    text = template(profile, "config.properties")
    stated = json.loads(javaproperties.loads(text)["model_snapshot"])["models"]["model"]["1.0"]
    with stock_torchserve(packed.parent, "model", text) as server:
        assert_runs_as_stated(server, "model", stated, queue=1024)
        threads = {each["threads"] for (each,) in at_once(server.predict, [[0]] * 32)}
        if stated["minWorkers"] > 1:
            assert threads == {max(1, usable_cores() // stated["minWorkers"])}
        metrics = re.search(r"Metrics address: (\S+)", server.log)[1]
        assert "ts_inference_requests_total" in server.http.get(f"{metrics}/metrics").text


@pytest.mark.slow
def test_each_yaml_template_boots(tmp_path, without_torch):
    handler = write_tree(tmp_path, {"first.py": FIRST_ONLY}) / "first.py"
    for profile in PROFILES:
        file = REPO / "config" / profile / "model-config.yaml"
        plain_archive(handler, tmp_path / "store", "--config-file", file, name=profile)
    with stock_torchserve(
        tmp_path / "store", "cpu", "load_models=all", env=without_torch
    ) as server:
        for profile in PROFILES:
            stated = yaml.safe_load(template(profile, "model-config.yaml"))
            assert_runs_as_stated(server, profile, stated, stated["jobQueueSize"])


@pytest.mark.slow
def test_classic_archives_of_every_format_boot_and_answer_a_crowd(config, tmp_path, without_torch):
    write_tree(tmp_path, {"first.py": FIRST_ONLY, "own.yaml": "responseTimeout: 33"})
    store, formats = tmp_path / "store", ["default", "tgz", "no-archive"]
    for name in formats:
        flags = ["--archive-format", name, "--config-file", tmp_path / "own.yaml"]
        plain_archive(tmp_path / "first.py", store, *flags, name=name)
    (store / "default.mar").rename(store / "another name é.mar")
    text = config("--model-store", store, "--profile", "throughput", "--cores", "12")
    keys = javaproperties.loads(text)
    with stock_torchserve(store, "default", text, env=without_torch) as server:
        for name in formats:
            stated = json.loads(keys["model_snapshot"])["models"][name]["1.0"]
            assert (stated["minWorkers"], stated["responseTimeout"]) == (2, 33)
            assert_runs_as_stated(server, name, stated, int(keys["job_queue_size"]))
            answers = at_once(lambda n: server.post("/predictions/{}", json=[n]).json(), range(16))
            assert answers == [[n] for n in range(16)]


@pytest.mark.slow
def test_serving_off_loopback_asks_for_a_token_and_says_how_to_get_one(tmp_path):
    handler = write_tree(tmp_path, {"echo.py": ECHO}) / "echo.py"
    with serve(handler, "--host", "0.0.0.0", host="torchserve") as server:
        server.url = server.url.replace("0.0.0.0", "127.0.0.1")
        assert server.v1(["a"]).status_code == 400
        curl = shlex.split(re.search(r"^  (curl .*)$", server.log, re.MULTILINE)[1])
        answer = subprocess.run([*curl, "-s", "--noproxy", "*"], capture_output=True).stdout
        assert json.loads(answer) == {"predictions": ["it's an example"]}

        file, renewal = re.search(r"The keys are in (\S+)\. .* (http\S+)", server.log).groups()

        def bearer(api):
            key = json.loads((tmp_path / file).read_text())[api]["key"]
            return {"Authorization": f"Bearer {key}"}

        old = bearer("inference")
        assert server.http.get(renewal, headers=bearer("API")).is_success
        for headers, status in ((old, 400), (bearer("inference"), 200)):
            assert server.post("/predictions/{}", json=["a"], headers=headers).status_code == status
