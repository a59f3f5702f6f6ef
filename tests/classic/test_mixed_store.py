"""A classic archive beside one of surehand's own, behind an API key."""

import pytest

from classic.answers import send
from classic.calls import MANAGEMENT, ROUTES, Call, as_json
from classic.stores import HANDLERS, ONE_WORKER, archive, on_surehand
from support.probes import PROBE
from support.servers import pack

KEY = "a-key-for-tests"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    store = pack(PROBE, tmp_path_factory.mktemp("mixed"), "--no-trial", name="own").parent
    archive(store, "echo", HANDLERS / "echo.py", config=ONE_WORKER)
    # Without the config.properties beside it, which names only the first.
    alone = store.rename(tmp_path_factory.mktemp("alone") / "store")
    with on_surehand(alone, SUREHAND_API_KEY=KEY) as server:
        server.http.headers["authorization"] = f"Bearer {KEY}"
        yield server


def test_each_kind_answers_in_its_own_way(server):
    body = {"instances": [1, 2]}
    assert server.post("/v1/models/own:predict", json=body).json() == {"predictions": [1, 2]}
    assert server.post("/v1/models/echo:predict", json=body).json()["row"] == repr({"body": body})


def test_the_models_routes_show_both(server):
    assert server.get("/models").json()["models"] == [
        {"modelName": name, "modelUrl": f"{name}.mar"} for name in ("echo", "own")
    ]
    for path in (
        "/models/own",
        "/models/own/1.0",
        "/models/own/all",
        "/models/own?customized=true",
    ):
        [own] = server.get(path).json()
        assert (own["modelName"], own["modelVersion"], own["batchSize"]) == ("own", "1.0", 16)
        assert [worker["status"] for worker in own["workers"]] == ["READY"]


def test_an_archive_of_surehands_own_answers_under_its_version(server):
    plain = server.post("/predictions/own", json=[1, 2])
    versioned = server.post("/predictions/own/1.0", json=[1, 2])
    assert (versioned.status_code, versioned.json()) == (200, plain.json())
    assert server.post("/predictions/own/2.0", json=[1, 2]).status_code == 404


@pytest.mark.parametrize("method", ["GET", "POST", "PUT", "DELETE"])
def test_every_route_to_a_classic_handler_needs_the_key(server, method):
    for path in (path for path in ROUTES if "greeter" not in path and "hello" not in path):
        call = as_json(path, 1, method=method)
        assert send(server, call).status == 401, path
        assert send(server, call._replace(headers=(("X-API-Key", KEY),))).status == 200, path


def test_the_models_routes_need_the_key_and_ping_does_not(server):
    for path in [*MANAGEMENT, "/models/echo?customized=true"]:
        assert send(server, Call(path, method="GET")).status == 401, path
    assert send(server, Call("/ping", method="GET")).status == 200


def test_the_key_does_not_reach_a_classic_handler(server):
    """It is given the request's headers, and may log them."""
    for headers in ({}, {"X-API-Key": KEY}):
        response = server.post("/predictions/echo", json=1, headers=headers)
        assert response.status_code == 200
        assert KEY not in response.text
