"""TensorFlow's threads do not survive a fork, so each worker must load after it has started."""

import json
import subprocess
import sys
from contextlib import closing, contextmanager
from http.client import HTTPConnection
from pathlib import Path

import pytest

from support.items import b64, noise, saved
from support.servers import HOSTS, at_once, running, serve, wait_for
from surehand.cli.ports import free_ports

HERE = Path(__file__).parent
IMAGES = [saved(noise(30, 20, seed)) for seed in range(16)]
V2_PROBES = ("/", "/v2/health/live", "/v2/health/ready", "/v2/models/model/ready")
PROBES = {"kserve": V2_PROBES, "own": V2_PROBES, "torchserve": ("/ping",)}


@contextmanager
def counted(host, model_dir, trail, workers):
    env = {"TRAIL": str(trail)}
    if host != "own":
        flags = ["--model-dir", model_dir, "--name", "model", "--workers", workers]
        with serve(HERE / "counted.py", *flags, host=host, env=env) as server:
            yield server
        return
    (port,) = free_ports(1)
    with running([sys.executable, HERE / "counted.py", model_dir, port], env=env) as server:
        server.name, server.url = "model", f"http://127.0.0.1:{port}"
        server.wait_for(lambda: server.log.count("Loaded Counted") == 2, "both workers")
        yield server


def noted(trail, name):
    return list(map(int, (trail / name).read_text().split())) if (trail / name).exists() else []


def send(server, image, **parameters):
    """Returns once the whole request has gone, on a connection of its own."""
    connection = HTTPConnection(server.url.removeprefix("http://"), timeout=120)
    body = json.dumps({"instances": [b64(image)], "parameters": parameters})
    connection.request(
        "POST", "/v1/models/model:predict", body, {"content-type": "application/json"}
    )
    return connection


def receive(connection):
    with closing(connection):
        return json.load(connection.getresponse())["predictions"][0]


def test_a_plain_fork_after_loading_hangs(classifier_dir):
    command = [sys.executable, HERE / "fork_after_loading.py", classifier_dir / "model.keras"]
    fates = subprocess.check_output(command, text=True, timeout=300).splitlines()
    assert fates == ["before loading: answered", "after loading: hung"]


@pytest.mark.parametrize("host", [*HOSTS, "own"])
def test_two_workers_load_once_each_and_probes_answer_while_both_are_busy(
    host, classifier_dir, scores_alone, tmp_path
):
    expected, held = list(map(scores_alone, IMAGES)), []

    def both_are_held():
        held.append(send(server, IMAGES[0], hold=True))
        return len(set(noted(tmp_path, "held"))) == 2

    with counted(host, classifier_dir, tmp_path, workers=2) as server:
        assert at_once(lambda image: receive(send(server, image)), IMAGES) == expected
        wait_for(both_are_held, "both workers to be inside predict")
        assert {server.get(path).status_code for path in PROBES[host]} == {200}
        (tmp_path / "release").touch()
        assert list(map(receive, held)) == expected[:1] * len(held)
        workers = set(noted(tmp_path, "held"))
        assert workers <= {each.pid for each in server.descendants()}
    assert sorted(noted(tmp_path, "loads")) == sorted(workers)


@pytest.mark.parametrize("host", HOSTS)
def test_one_worker_serves_many_callers_at_once(host, classifier_dir, scores_alone, tmp_path):
    with counted(host, classifier_dir, tmp_path, workers=1) as server:
        first = send(server, IMAGES[0], hold=True)
        wait_for(lambda: noted(tmp_path, "held"), "the worker to be inside predict")
        others = [send(server, image) for image in IMAGES[1:]]
        assert {server.get(path).status_code for path in PROBES[host]} == {200}
        (tmp_path / "release").touch()
        assert list(map(receive, [first, *others])) == list(map(scores_alone, IMAGES))
    assert len(noted(tmp_path, "loads")) == 1
    assert max(noted(tmp_path, "chunks")) > 1
