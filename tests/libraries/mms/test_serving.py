"""A packed handler on the real Multi Model Server, started as `pack` says."""

import os
import re
import subprocess
import sys
from pathlib import Path

import mms
import pytest

from support.mms import BASE_SUREHAND, stock_mms
from support.probes import PROBE, loads_in
from support.projects import ECHO, assert_plain_error, write_tree
from support.servers import at_once, pack, running, serve, surehand
from surehand.cli.ports import free_ports
from surehand.torchserve_files.keys import MMS_PROPERTIES

JSON = {"content-type": "application/json"}


@pytest.fixture(scope="module")
def archive(tmp_path_factory):
    out = tmp_path_factory.mktemp("out")
    settings = [f"handler.{name}={out / name}" for name in ("loads", "sabotage")]
    flags = [f"--set={each}" for each in (*settings, "chunk_timeout=2", "max_body_bytes=10MB")]
    return pack(PROBE, out, "--server", "mms", "--no-trial", *flags, command=BASE_SUREHAND)


@pytest.fixture(scope="module")
def server(archive):
    with stock_mms(archive, batch_size=4, max_batch_delay=150) as server:
        yield server


def test_the_printed_commands_serve_every_model_in_the_folder_in_batches(tmp_path):
    write_tree(tmp_path, {"code/echo.py": ECHO})
    pack("code/echo.py", "my dist", "--server", "MMS", command=BASE_SUREHAND, cwd=tmp_path)
    again = ["pack", "code/echo.py", "--name", "b-2.x", "--out", "my dist", "--set", "workers=2"]
    printed = surehand(*again, command=BASE_SUREHAND, cwd=tmp_path).stdout
    script = "\n".join(re.findall(r"(?m)^  (.*)", printed))
    config = tmp_path / "my dist/config/config.properties"
    inference, management = (f"127.0.0.1:{port}" for port in free_ports(2))

    def moved(text):
        return text.replace("127.0.0.1:8080", inference).replace("127.0.0.1:8081", management)

    config.write_text(moved(config.read_text()))
    env = {"TEMP": str(tmp_path), "TMPDIR": str(tmp_path), "no_proxy": "*"}
    env["PATH"] = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    script = f"{moved(script)}\necho Registered\nsleep 600"
    try:
        with running(["sh", "-ec", script], tmp_path, env) as server:
            server.wait_for(lambda: "Registered\n" in server.log, "the commands")
            server.url, server.v1_path = f"http://{inference}", "/predictions/{}"
            for server.name, workers in (("model", 1), ("b-2.x", 2)):
                assert server.predict(["é"]) == ["é"]
                told = server.http.get(f"http://{management}/models/{server.name}").json()
                assert (told["batchSize"], len(told["workers"])) == (64, workers)
    finally:
        subprocess.run(["multi-model-server", "--stop"], env={**os.environ, **env}, check=True)


def test_requests_share_a_batch_and_each_has_its_own_error(server):
    bodies = ['{"instances": ["%s"], "parameters": {"tell": true}}' % each for each in "ab"]  # noqa: UP031
    bodies += ['{"instances": [', '{"instances": ["raise"]}']

    def send_all():
        answers = at_once(lambda b: server.post("/predictions/{}", content=b, headers=JSON), bodies)
        assert [each.status_code for each in answers] == [200, 200, 400, 500]
        return sorted(answers[0].json()["predictions"][0]["chunk"]) == ["a", "b"]

    server.wait_for(send_all, "a shared batch")


REQUESTS = [
    {"json": {"instances": ["é", 1.5, None]}},
    {"json": {"a": [1]}},
    {"json": ["a", "refuse"]},
    {"json": {"instances": ["a"], "parameters": {"pouse": 1}}},
    {"content": "plain é", "headers": {"content-type": "text/plain; charset=utf-8"}},
    {"content": b"\xff\xfe\x00", "headers": {"content-type": "text/plain"}},
    {"content": b"\x89PNG\xff", "headers": {"content-type": "application/octet-stream"}},
    {"content": b"\xef\xbb\xbf[1]", "headers": {"content-type": "Application/JSON"}},
    {"content": b"no type"},
    {"content": b"", "headers": JSON},
    {"data": {"data": "a form é"}},
    {"data": {"x": "1", "y": "two"}},
    {"files": {"data": ("a.bin", b"\x00\xff")}},
    {"files": {"x": ("a.json", b'{"k": 1}', "application/json"), "y": (None, "text")}},
    {"json": ["huge"]},
    {"json": ["x" * 8_000_000]},
    {"json": ["x" * 11_000_000]},
]


def test_the_same_archive_gives_the_same_answers_as_on_torchserve(server, archive):
    def answers(server):
        sent = (server.post("/predictions/{}", **request) for request in REQUESTS)
        return [
            (each.status_code, each.headers["content-type"], len(each.text), each.text[:300])
            for each in sent
        ]

    with serve(archive, host="torchserve", command=BASE_SUREHAND) as torchserve:
        expected = answers(torchserve)
    assert {status for status, *_ in expected} == {200, 400, 413}
    assert answers(server) == expected


@pytest.mark.parametrize("path", ["/invocations?model_name={}", "/models/{}/invoke", "/{}/predict"])
def test_the_servers_other_routes(server, path):
    assert server.post(path, json=["a"]).json() == ["a"]


def test_a_hung_worker_is_ended_and_its_replacement_tells_why_it_cannot_load(server, archive):
    """Multi Model Server by itself never kills a worker."""
    folder = archive.parents[1]
    before = loads_in(folder)
    (folder / "sabotage").touch()
    assert server.v1(["hang"]).status_code == 500
    server.wait_for(lambda: "in wait_for_ever" in server.log, "the stack")
    answer = server.v1(["a"])
    assert answer.status_code == 503
    assert "Probe.load failed: OSError. The server's log" in answer.json()["error"]
    server.wait_for(lambda: "OSError: the weights have gone" in server.log, "the cause")
    (folder / "sabotage").unlink()
    server.wait_for(lambda: server.v1(["a"]).is_success, "another try")
    assert loads_in(folder)[-1] not in before


def test_pack_says_what_to_do_when_the_servers_archiver_has_replaced_torchserves(tmp_path):
    write_tree(tmp_path, {"echo.py": ECHO})
    result = surehand("pack", "echo.py", "--name", "a", "--out", "out", cwd=tmp_path)
    assert_plain_error(result, "--force-reinstall --no-deps torch-model-archiver")


@pytest.mark.parametrize(
    ("flag", "advice"),
    [("--install-requirements", "Leave out --install"), ("--profile=kserve", "another --profile")],
)
def test_pack_refuses_what_only_torchserve_can_do(tmp_path, flag, advice):
    write_tree(tmp_path, {"echo.py": ECHO})
    arguments = ["pack", "echo.py", "--name", "a", "--out", "out", "--server", "mms", flag]
    assert_plain_error(surehand(*arguments, command=BASE_SUREHAND, cwd=tmp_path), advice)
    assert not (tmp_path / "out").exists()


def test_check_knows_the_keys_that_the_jar_reads():
    jar = Path(mms.__file__).parent / "frontend/model-server.jar"
    manager = "com.amazonaws.ml.mms.util.ConfigManager"
    fields = surehand("-p", "-constants", "-cp", jar, manager, command=["javap"]).stdout
    elsewhere = {"NUM_WORKERS", "vmargs", "plugins_path"}  # In a method, and in the launcher
    assert {*re.findall(r'= "([a-z_]+)";', fields), *elsewhere} == MMS_PROPERTIES
