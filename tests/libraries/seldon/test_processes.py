"""Seldon's threads and processes: concurrent calls, loading, health and hangs."""

import json
import re
import shlex
import subprocess
import zipfile
from statistics import mean

import httpx
import psutil
import pytest
from google.protobuf import json_format
from grpc import RpcError, StatusCode

from support.probes import loads_in, marks
from support.seldon import INSTALLED, PYTHON, message_class, over_grpc, seldon, starting_seldon
from support.servers import REPO, at_once, surehand

PLAIN_CLASS = """
import threading
import time

class Plain:
    lock = threading.Lock()

    def predict(self, X, names, meta=None):
        assert self.lock.acquire(blocking=False), "the model was entered twice at once"
        time.sleep(0.05)
        self.lock.release()
        return X.tolist()
"""
OVERLAP = "the model was entered twice at once"


def test_64_callers_never_overlap_and_keep_sharing_chunks(server, request):
    """The probe fails if it is entered twice. Each caller sends again as soon as it is answered."""
    mark = request.node.callspec.id

    def caller(number):
        for turn in range(4):
            assert server.predict([[number, turn]], pause=0.25, mark=mark) == [[number, turn]]

    at_once(caller, range(64))
    assert sum(marks(server, mark)) == 64 * 4
    assert mean(marks(server, mark)) > 2
    assert OVERLAP not in server.log
    assert at_once(server.predict, [["thread"]] * 16) == [["model"]] * 16


def test_a_plain_seldon_class_does_overlap(project):
    folder = project()
    (folder / "Plain.py").write_text(PLAIN_CLASS)
    with seldon(folder, "Plain", "--threads", 64, "--grpc-workers", 0, env=INSTALLED) as server:
        assert server.predict([1]) == [1]
        responses = at_once(lambda number: server.v1([number]), range(64))
    assert any(OVERLAP in response.text for response in responses)


def test_each_worker_loads_once_and_no_parent_does(rest):
    rest.wait_for(lambda: len(loads_in(rest.folder)) >= 3, "two REST workers and one for gRPC")
    loads = loads_in(rest.folder)
    assert len(loads) == len(set(loads)) == 3
    assert set(loads) < {each.pid for each in rest.descendants() if not each.children()}


def test_before_the_fork_no_handler_is_imported_and_nothing_is_started(project):
    script = (
        "import os, sys; from Model import Model; Model(); "
        "print(len(os.listdir('/proc/self/task')), *sys.modules)"
    )
    result = surehand("-c", script, command=[PYTHON], cwd=project(), env=INSTALLED)
    threads, *modules = result.stdout.split()
    assert threads == "1", result.stdout
    assert "surehand" in modules
    assert not {"probe", "numpy", "torch", "seldon_core", "flask", "grpc"} & set(modules)


def test_the_tests_keep_seldon_on_loopback(rest):
    family = [psutil.Process(rest.process.pid), *rest.descendants()]
    bound = {each.laddr for member in family for each in member.connections() if not each.raddr}
    assert len({address.port for address in bound}) == 3
    assert {address.ip for address in bound} <= {"127.0.0.1", "::ffff:127.0.0.1"}


def test_a_grpc_request_whose_deadline_has_passed_is_dropped(grpc):
    tags = {"parameters": {"pause": 0.2, "mark": "dropped"}}
    message = {"data": {"ndarray": [0] * 160}, "meta": {"tags": tags}}
    with pytest.raises(RpcError) as raised:
        grpc.call(json_format.ParseDict(message, message_class()()), timeout=0.5)
    assert raised.value.code() == StatusCode.DEADLINE_EXCEEDED
    grpc.wait_for(lambda: "code=deadline_exceeded" in grpc.log, "the request to end")
    assert 0 < sum(marks(grpc, "dropped")) < 160


def test_a_load_that_seldon_would_swallow_stops_the_server(project):
    folder = project()
    with (folder / "code/probe.py").open("a") as file:
        file.write("\nProbe.load = lambda *_: object().to('cpu')\n")
    with starting_seldon(folder, "Model", env=INSTALLED) as server:
        assert server.process.wait(60) != 0
        assert "probe.py cannot serve. Probe.load failed: AttributeError" in server.log


def test_health_waits_for_grpc_to_load(project):
    folder = project()
    with (folder / "code/probe.py").open("a") as file:
        file.write("\nwhile multiprocessing.parent_process() and not Path('go').exists():\n")
        file.write("    time.sleep(0.02)\n")
    with starting_seldon(folder, "Model", env=INSTALLED) as server:
        server.wait_for(lambda: "still loading" in server.get("/health/status").text, "a 503")
        assert server.get("/health/status").status_code == 503
        (folder / "code/go").touch()
        server.wait_for(lambda: server.get("/health/status").is_success, "the load")
        report = {"loaded": True, "handler": "Probe", "device": "cpu"}
        assert server.get("/health/status").json() == {"jsonData": report}


def test_a_hang_prints_its_stack_and_ends_the_worker(project):
    parameters = json.dumps([{"name": "chunk_timeout", "value": "1", "type": "FLOAT"}])
    flags = ("--threads", 4, "--parameters", parameters)
    with seldon(project(), "Model", *flags, env=INSTALLED) as server, over_grpc(server) as grpc:
        pid = server.predict([0], tell=True)[0]["pid"]
        with pytest.raises(httpx.TransportError):
            server.v1(["hang"])
        assert server.log.count("in wait_for_ever") == 1
        assert server.predict([0], tell=True)[0]["pid"] != pid
        assert server.get("/health/status").is_success

        with pytest.raises(RpcError):
            grpc.v1(["hang"])
        assert server.log.count("in wait_for_ever") == 2
        server.wait_for(lambda: server.get("/health/status").status_code == 503, "bad health")
        assert "a gRPC worker has ended" in server.get("/health/status").text


@pytest.mark.parametrize(
    ("arguments", "text"),
    [
        ("SeldonModel", "TypeError: SeldonModel takes the path"),
        ("'code/prob.py'", "is not a handler file or an unpacked archive. Check the path"),
        ("'model.mar'", "Unzip it"),
        ("'code/probe.py', 'wieghts'", "There is no folder at wieghts"),
        ("'code/probe.py', max_batchsize=1", 'Did you mean "max_batch_size"?'),
    ],
)
def test_a_mistake_in_the_glue_is_reported_before_seldon_starts(project, arguments, text):
    script = f"from surehand import SeldonModel; SeldonModel({arguments})"
    result = surehand("-c", script, command=[PYTHON], cwd=project(), env=INSTALLED)
    assert text in result.stdout.splitlines()[-1]


def blocks(page, language):
    return re.findall(rf"(?ms)^```{language}\n(.*?)^```", (REPO / page).read_text())


@pytest.mark.parametrize("is_packed", [True, False], ids=["archive", "file"])
def test_the_manuals_examples(tmp_path, is_packed):
    (tmp_path / "words.py").write_text(blocks("README.md", "python")[0])
    packed, from_file = (
        [shlex.split(line, comments=True) for line in block.splitlines()]
        for block in blocks("docs/guides/seldon.md", "sh")
    )
    if is_packed:
        pack, (_, archive, _, target), (_, inside), start = packed
        assert surehand(*pack[1:], cwd=tmp_path).returncode == 0
        with zipfile.ZipFile(tmp_path / archive) as files:
            files.extractall(tmp_path / target)
        folder, env = tmp_path / inside, {}
    else:
        (tmp_path / "Model.py").write_text(blocks("docs/guides/seldon.md", "py")[0])
        (tmp_path / "weights").mkdir()
        (start,), folder, env = from_file, tmp_path, INSTALLED
    exchanges = re.findall(
        r"(?m)^\$ (curl .*)\n(.*)$", blocks("docs/guides/seldon.md", "console")[0]
    )
    assert len(exchanges) == 4
    with seldon(folder, *start[1:], env=env) as server:
        for line, shown in exchanges:
            curl = shlex.split(line.replace("localhost:9000", server.url))
            assert (
                subprocess.check_output([*curl, "-s", "--noproxy", "*"], text=True) == f"{shown}\n"
            )
