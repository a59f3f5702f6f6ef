"""Versions, loading on demand and the model API, with archives of surehand's own."""

import os
import shutil
import signal
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest
from check.samples import archive

from support.projects import assert_plain_error, write_tree
from support.servers import at_once, pack, serve, surehand, wait_for
from support.versions import build, steady_traffic, version_of
from surehand.core.errors import SetupError
from surehand.server.auth import ApiKey
from surehand.server.options import ServerOptions

pytestmark = pytest.mark.slow

KEY = "a-key"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    store = tmp_path_factory.mktemp("store")
    build(store / "a-1.mar", "a", "VERSION = 1")
    build(store / "a-2.mar", "a", "VERSION = 2", "2.0")
    build(store / "a-0.5.mar", "a", "raise ValueError('hunter2')", "0.5")
    build(store / "a-0.1.mar", "a", "VERSION = 0.1", "0.1")
    with serve(store, "--enable-model-api", env={"SUREHAND_API_KEY": KEY}) as server:
        server.store, server.http.headers["x-api-key"] = store, KEY
        yield server


def call(server, line, **how):
    method, path = line.split()
    return server.http.request(method, server.url + path, **how)


def workers(server, reference):
    return [each["pid"] for each in server.get(f"/models/{reference}").json()[0]["workers"]]


def test_only_the_default_loads_at_the_start_and_another_loads_at_its_first_request(server):
    assert (len(workers(server, "a")), workers(server, "a/1.0")) == (1, [])
    assert server.get("/v2/models/a/versions/1/ready").status_code == 200
    assert workers(server, "a/1.0") == []
    assert at_once(lambda _: version_of(server, "a/1.0"), range(4)) == [1] * 4
    assert (version_of(server, "a"), len(workers(server, "a/1.0"))) == (2, 1)
    tensor = {"name": "x", "datatype": "INT64", "shape": [1], "data": [0]}
    answer = server.post("/v2/models/a/versions/1/infer", json={"inputs": [tensor]})
    assert answer.json()["model_name"] == "a"


def test_the_default_and_the_workers_change_with_no_failed_request(server):
    with steady_traffic(server):
        for version in (1, 2):
            assert call(server, f"PUT /models/a/{version}.0/set-default").status_code == 200
            assert version_of(server, "a") == version
        for count in (3, 1):
            assert call(server, f"PUT /models/a?min_worker={count}&synchronous=true").is_success
            assert len(workers(server, "a")) == server.metric("workers_ready", model="a") == count
    assert 'model="a/2.0"' not in server.get("/metrics").text


def test_a_version_that_cannot_load_does_not_become_the_default(server):
    refused = call(server, "PUT /models/a/0.5/set-default")
    assert (refused.status_code, "hunter2" in refused.text) == (500, False)
    assert (version_of(server, "a"), version_of(server, "a/0.5")) == (2, 503)
    assert server.get("/v2/models/a/versions/0.5/ready").status_code == 503
    assert call(server, "DELETE /models/a/0.5").is_success


def test_a_version_never_answers_from_an_archive_that_has_been_replaced(server):
    shutil.copy(server.store / "a-2.mar", server.store / "a-0.1.mar")
    assert version_of(server, "a/0.1") == 503
    server.wait_for(lambda: "has changed or gone" in server.log, "the cause")
    assert call(server, "DELETE /models/a/0.1").is_success


def test_kserves_routes_load_reload_and_unload(server):
    assert call(server, "POST /v2/repository/models/b/load").status_code == 404
    for version in (1, 2):
        build(server.store / "b.mar", "b", f"VERSION = {version}")
        loaded = call(server, "POST /v2/repository/models/b/load")
        assert (loaded.json(), version_of(server, "b")) == ({"name": "b", "load": True}, version)
    unloaded = call(server, "POST /v2/repository/models/b/unload")
    assert (unloaded.json(), version_of(server, "b")) == ({"name": "b", "unload": True}, 404)
    index = call(server, "POST /v2/repository/index").json()
    assert {"name": "b", "version": "1.0", "state": "UNAVAILABLE"} in index
    assert {"name": "a", "version": "2.0", "state": "READY"} in index
    assert call(server, "POST /v2/repository/models/b/unload").status_code == 404


@pytest.mark.parametrize(
    "ending", ["DELETE /models/c", "PUT /models/c?min_worker=0&synchronous=true"]
)
def test_a_model_answers_its_open_requests_before_it_goes(server, tmp_path, ending):
    call(server, "POST /models?url=a-1.mar&model_name=c&initial_workers=1").raise_for_status()
    body = {"instances": [0] * 3200, "parameters": {"gate": str(tmp_path / "go")}}
    with ThreadPoolExecutor() as threads:
        spanning = threads.submit(server.post, "/v1/models/c:predict", json=body)
        server.wait_for(lambda: server.metric("queue_items", model="c") > 3000, "the request")
        ended = threads.submit(call, server, ending)
        server.wait_for(lambda: version_of(server, "c") in (404, 503), "new requests to be refused")
        assert not ended.done()
        (tmp_path / "go").touch()
        assert (len(spanning.result().json()["predictions"]), ended.result().status_code) == (
            3200,
            200,
        )
    call(server, "DELETE /models/c")


def register(server, file, name, workers=0):
    line = f"POST /models?url={file}&model_name={name}&initial_workers={workers}"
    call(server, line).raise_for_status()


def test_a_classic_version_answers_beside_a_default_of_the_other_kind(server):
    archive(server.store / "classic.mar", version="0.5")
    register(server, "a-1.mar", "d")
    register(server, "classic.mar", "d", 1)
    assert server.post("/predictions/d/0.5", json=[0]).text == "ok"
    call(server, "POST /v2/repository/models/d/unload").raise_for_status()


def test_a_failed_scale_up_does_not_fail_later_calls(server, tmp_path):
    build(
        server.store / "e.mar", "e", f"import os; os.mkdir({str(tmp_path / 'once')!r}); VERSION = 1"
    )
    register(server, "e.mar", "e", 1)
    scale = "PUT /models/e?synchronous=true&min_worker="
    assert [call(server, scale + count).status_code for count in "21"] == [500, 200]
    call(server, "DELETE /models/e").raise_for_status()


@pytest.mark.parametrize(
    ("first", "second", "answer"),
    [
        ("PUT /models/f/2.0/set-default", "PUT /models/f/1.0/set-default", 1),
        ("POST /v2/repository/models/f/load", "POST /v2/repository/models/f/unload", 404),
    ],
)
def test_a_call_that_waits_for_a_load_does_not_undo_a_later_one(
    server, tmp_path, first, second, answer
):
    began, go = (str(tmp_path / name) for name in ("began", "go"))
    slow = (
        f"import os, time; os.mkdir({began!r})\nwhile not os.path.exists({go!r}): time.sleep(0.01)"
    )
    build(server.store / "f.mar", "f", f"{slow}\nVERSION = 2", "2.0")
    register(server, "a-1.mar", "f", 1)
    register(server, "f.mar", "f")
    with ThreadPoolExecutor() as threads:
        waiting = threads.submit(call, server, first)
        server.wait_for((tmp_path / "began").exists, "the load")
        call(server, second).raise_for_status()
        (tmp_path / "go").touch()
        waiting.result()
    assert version_of(server, "f") == answer
    call(server, "POST /v2/repository/models/f/unload")


def test_a_register_call_that_kserves_load_overtakes_gets_a_conflict(server, tmp_path):
    first = str(tmp_path / "first")
    only_the_first_hangs = f"if not os.path.exists({first!r}): os.mkdir({first!r}); time.sleep(99)"
    build(server.store / "g.mar", "g", f"import os, time; VERSION = 1\n{only_the_first_hangs}")
    with ThreadPoolExecutor() as threads:
        registering = threads.submit(call, server, "POST /models?url=g.mar&initial_workers=1")
        server.wait_for((tmp_path / "first").exists, "the load")
        call(server, "POST /v2/repository/models/g/load").raise_for_status()
        assert (registering.result().status_code, version_of(server, "g")) == (409, 1)
    call(server, "DELETE /models/g").raise_for_status()


def test_versions_without_a_default_or_with_changed_weights(tmp_path):
    archive(tmp_path / "c-2.mar", "c", "2.0", "asyncCommunication: true")
    archive(tmp_path / "c-1.mar", "c", "1.0")
    archive(tmp_path / "w-2", "w", "2.0")
    archive(tmp_path / "w-1", "w", "1.0", files={"weights.bin": "old"})
    with serve(tmp_path, "--enable-model-api") as server:
        assert len(workers(server, "c/1.0")) == 1
        assert call(server, "DELETE /models/c/1.0").status_code == 200
        (tmp_path / "w-1/weights.bin").write_text("new")
        assert server.post("/predictions/w/1.0").status_code == 503


def test_a_version_that_has_never_loaded_does_not_keep_a_broken_server_alive(tmp_path):
    once = f"import os; os.mkdir({str(tmp_path / 'once')!r}); VERSION = 2"
    build(tmp_path / "store/a-1.mar", "a", "VERSION = 1")
    build(tmp_path / "store/a-2.mar", "a", once, "2.0")
    with serve(tmp_path / "store") as server:
        os.kill(*workers(server, "a"), signal.SIGKILL)
        wait_for(lambda: server.get("/v2/health/live").status_code == 503, "the probe to fail", 30)


def test_the_model_api_needs_the_key(server):
    for line in ("DELETE /models/a/1.0", "POST /v2/repository/models/a/unload"):
        assert call(server, line, headers={"x-api-key": ""}).status_code == 401


def test_off_loopback_it_does_not_start_without_a_key():
    with socket.socket() as unbound:  # Its address is 0.0.0.0, though it listens nowhere.
        ServerOptions(unbound, key=ApiKey(KEY), enables_model_api=True).check()
        with pytest.raises(SetupError, match="needs an API key"):
            ServerOptions(unbound, enables_model_api=True).check()


def test_only_the_model_api_makes_an_empty_store_a_valid_start(tmp_path):
    assert_plain_error(surehand("serve", tmp_path, "--port", 0), str(tmp_path))
    with serve(tmp_path, "--enable-model-api") as server:
        assert server.get("/ping").status_code == server.get("/v2/health/ready").status_code == 200
        assert "has no model" in call(server, "POST /v2/repository/models/a/unload").text
        build(tmp_path / "a.mar", "a", "VERSION = 1")
        call(server, "POST /models?url=a.mar&initial_workers=1").raise_for_status()
        assert version_of(server, "a") == 1


CHAIN = """
import surehand

class Chain(surehand.Handler):
    async def preprocess(self, item):
        return (await surehand.call("b", [item]))[0]

    def predict(self, items):
        return items
"""
EMBEDDER = """
import surehand

@surehand.serves("embeddings")
class Lengths(surehand.Handler):
    def predict(self, texts: list[str]):
        return [[3.0, len(text)] for text in texts]
"""


def test_models_take_turns_under_a_limit_and_an_idle_one_is_unloaded(tmp_path):
    store = tmp_path / "model-store"
    write_tree(tmp_path, {"chain/handler.py": CHAIN, "lengths/handler.py": EMBEDDER})
    pack(tmp_path / "chain", tmp_path, "--no-trial", name="chain")
    pack(tmp_path / "lengths", tmp_path, "--no-trial", "--set", "idle_timeout=1", name="lengths")
    pack(tmp_path / "lengths", tmp_path, "--no-trial", name="other")
    for name in "ab":
        build(store / f"{name}.mar", name, f"VERSION = {name!r}")
    with serve(store, "--max-loaded-models", 1) as server:
        assert server.metric("workers_ready") == 1
        with steady_traffic(server):  # The loaded model is never idle, and still has to make room.
            assert version_of(server, "b") == "b"
        assert version_of(server, "chain") == "b"
        for _ in range(2):
            answer = server.post("/v1/embeddings", json={"model": "lengths", "input": "abcd"})
            assert answer.json()["data"][0]["embedding"] == pytest.approx([0.6, 0.8])
            assert server.metric("workers_ready") == 1
            mistyped = server.post("/v1/embeddings", json={"model": "othr", "input": "abcd"})
            assert mistyped.status_code == 404
            server.wait_for(lambda: not server.descendants(), "the idle model's worker to end")
            assert server.get("/ping").status_code == 200
