"""The same management calls, in the same order, on the real TorchServe and on surehand."""

import json

import pytest

from classic.answers import assert_same, send
from classic.calls import JSON, Call
from classic.stores import wait_for_workers

pytestmark = pytest.mark.slow


def call(line, folder=None):
    """A line is a method, a path and perhaps a JSON body. Predictions go to the inference port."""
    method, path, *body = line.replace("FOLDER", str(folder)).split(maxsplit=2)
    is_management = not path.startswith(("/predictions", "/ping"))
    content = body[0].encode() if body else b""
    return Call(path, content, JSON if body else None, method, management=is_management)


# Each line starts with the status that both must give.
SCRIPTS = {
    "versions": """
        200 POST /models?url=m.mar&initial_workers=1
        409 POST /models?url=m.mar
        200 POST /models?url=m2.mar&initial_workers=1&batch_size=3&max_batch_delay=0
        200 POST /predictions/m
        200 POST /predictions/m/2.0
        200 GET /models
        200 GET /models/m/all
        403 DELETE /models/m
        403 DELETE /models/m/1.0
        404 PUT /models/m/3.0/set-default
        200 PUT /models/m/2.0/set-default
        200 PUT /models/m/2.0/set-default
        200 POST /predictions/m
        200 POST /predictions/m/1.0
        200 GET /models
        404 DELETE /models/m/3.0
        200 DELETE /models/m/1.0
        404 DELETE /models/m/1.0
        404 POST /predictions/m/1.0
        200 DELETE /models/m
        404 POST /predictions/m
        404 GET /models/m
    """,
    "scaling": """
        200 POST /models?url=m.mar&model_name=s&response_timeout=7&startup_timeout=9
        200 GET /models/s
        503 POST /predictions/s
        503 POST /predictions/s/1.0
        200 GET /ping
        200 PUT /models/s?min_worker=2&synchronous=TRUE
        200 PUT /models/s/1.0?min_worker=1&max_worker=5&synchronous=true
        200 GET /models/s
        200 PUT /models/s?min_worker=x&synchronous=true&model_version=1.0
        200 GET /models/s
        200 POST /predictions/s
        400 PUT /models/s?min_worker=2&max_worker=1
        404 PUT /models/s/2.0
        200 PUT /models/s?min_worker=0&synchronous=true
        503 POST /predictions/s
        202 PUT /models/s
        200 WAIT /predictions/s
        200 DELETE /models/s
    """,
    "registering": """
        200 POST /models {"url": "m.mar", "model_name": "j", "batch_size": 2, "max_batch_delay": 5}
        200 GET /models/j
        200 DELETE /models/j
        200 POST /models?url=sized.mar&initial_workers=1&response_timeout=7
        200 GET /models/sized
        200 DELETE /models/sized
        202 POST /models?url=tarred.tar.gz&initial_workers=1&synchronous=false
        200 WAIT /predictions/tarred
        200 DELETE /models/tarred/1.0
        200 POST /models?url=unpacked&initial_workers=1&handler=other.py&runtime=python
        200 POST /predictions/unpacked
        200 DELETE /models/unpacked
        200 POST /models?url=file://FOLDER/elsewhere/allowed.mar
        200 GET /models
        200 DELETE /models/allowed
        200 POST /models?url=FOLDER/model-store/m.mar&model_name=
        200 DELETE /models/m
        500 POST /models?url=broken.mar&initial_workers=1
        404 GET /models/broken
    """,
    "mistakes": """
        400 POST /models
        400 POST /models {}
        404 POST /models?url=
        404 POST /models?url=absent.mar
        404 POST /models?url=../outside
        404 POST /models?url=file://FOLDER/model-store/m.mar
        404 POST /models?url=http://127.0.0.1:9/m.mar
        400 POST /models?url=file://FOLDER/elsewhere/absent.mar
        400 POST /models?url=m.mar&runtime=perl
        404 PUT /models/absent
        400 PUT /models/absent?min_worker=2&max_worker=1
        404 PUT /models/absent/1.0/set-default
        404 DELETE /models/absent
        404 DELETE /models/absent/1.0
        405 PUT /models
        405 DELETE /models
        405 POST /models/first
        405 POST /models/first/1.0
        404 PUT /models/first/1.0/other
        404 GET /nowhere
        404 GET /metrics
    """,
}


@pytest.mark.parametrize("name", SCRIPTS)
def test_a_script_gets_the_same_answers(managed, name):
    for line in SCRIPTS[name].strip().splitlines():
        status, request = line.split(maxsplit=1)
        if request.startswith("WAIT"):
            for server in managed:
                wait_for_workers(server)
        request = call(request.replace("WAIT", "POST"), managed.surehand.folder)
        assert assert_same(managed, request) == int(status), line


@pytest.mark.parametrize(
    ("line", "status", "said"),
    [
        ("POST /models?url=FOLDER/outside", 404, "Model not found at"),
        ("POST /models?url=m.mar&handler=os:system", 400, "neither a file in the archive"),
        ("POST /models?url=m.mar&handler=FOLDER/outside/handler.py", 400, "neither a file"),
        ("POST /models?url=m.mar&model_name=a/b", 400, "cannot be a model's name"),
        ("POST /models?url=m.mar&initial_workers=100000", 400, "from 0 to 256"),
        ("POST /models?url=torn.mar", 400, "torn.mar"),
        ("POST /models?url=a%00b", 404, "Model not found at"),
        ("POST /models {", 400, "must be a JSON object"),
        ("PUT /models/first?min_worker=-1", 400, "from 0 to 256"),
    ],
)
def test_what_only_surehand_refuses_is_named(managed, line, status, said):
    server = managed.surehand
    answer = send(server, call(line, server.folder))
    assert (answer.status, said in json.loads(answer.body)["message"]) == (status, True)
    assert assert_same(managed, call("GET /models")) == 200


def test_each_port_serves_its_own_api(managed):
    server = managed.surehand
    for method, path in [
        ("DELETE", "/models/first"),
        ("POST", "/v2/repository/models/first/unload"),
    ]:
        refused = server.http.request(method, server.url + path)
        assert (refused.status_code, "management port" in refused.text) == (405, True)
    assert server.post("/v2/repository/index").status_code == 200
    assert server.http.post(f"{server.management_url}/predictions/first").status_code == 404
    assert server.http.get(server.metrics_url.replace("metrics", "models")).status_code == 404
    assert server.metric("workers_ready", model="first") == 1


def test_a_web_page_cannot_change_models(managed):
    server, origin = managed.surehand, {"origin": "https://example.com"}
    refused = server.http.post(f"{server.management_url}/models?url=m.mar", headers=origin)
    assert (refused.status_code, "API key" in refused.text) == (403, True)
