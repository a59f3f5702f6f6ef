"""What a handler can count on, whichever host runs it.

`make test-hosts` runs this on one archive and all four hosts. `make test` runs it on the servers
that the other tests here have started.
"""

import base64
import io
import json
import re

import grpc
import httpx
import pytest
from PIL import Image

from support.servers import at_once

EVERY_HOST = ["built_in", "torchserve", "mms", "seldon", "seldon_grpc"]
ALREADY_RUNNING = ["built_in", "torchserve", "plain_torchserve", "kserve_model"]
JAVA_HOSTS = ("torchserve", "plain_torchserve", "mms")


def pytest_generate_tests(metafunc):
    hosts = EVERY_HOST if metafunc.config.getoption("--every-host") else ALREADY_RUNNING
    if "server" in metafunc.fixturenames:
        metafunc.parametrize("host", hosts)


@pytest.fixture
def server(request, host):
    return request.getfixturevalue(host)


@pytest.fixture
def typed_probe(pytestconfig):
    if not pytestconfig.getoption("--every-host"):
        pytest.skip("the other tests here need a probe that takes anything, in plain hooks")


def ask(server, body, headers=None):
    """Send a body to /predictions, or to Seldon as `jsonData`."""
    if not hasattr(server, "send"):
        return server.post("/predictions/{}", json=body, headers=headers)
    response = server.send({"jsonData": body}, headers)
    message = response.json()
    if response.is_success:
        return httpx.Response(200, json=message["jsonData"])
    error = {"error": message["status"]["info"], "code": message["status"]["reason"]}
    return httpx.Response(response.status_code, json=error)


def respond(**arguments):
    return f"respond:{json.dumps(arguments)}"


def test_a_process_loads_once_and_inherits_no_load(server):
    for answer in at_once(lambda _: server.predict(["loads"], tell=True)[0], range(16)):
        assert answer["item"] == [answer["pid"]]


def test_a_request_of_any_size_runs_in_chunks(server):
    answers = server.predict(list(range(1000)), tell=True)
    assert [answer["item"] for answer in answers] == list(range(1000))
    assert max(len(answer["chunk"]) for answer in answers) == 16


def test_concurrent_callers_share_chunks_and_get_their_own_answers(server):
    answers = at_once(lambda n: server.predict([n], tell=True, pause=0.03)[0], range(64))
    assert [answer["item"] for answer in answers] == list(range(64))
    assert max(len(answer["chunk"]) for answer in answers) > 1


def test_a_batch_of_answers_gets_through_wherever_a_read_cuts_it(server):
    for step in range(1, 9):
        texts = ["a" * step * number for number in range(16)]
        assert at_once(lambda text: server.predict([text])[0], texts) == texts


@pytest.mark.parametrize(("poison", "status"), [("raise", 500), ("refuse", 400), ("exit", 500)])
def test_one_bad_request_in_sixteen_fails_alone(server, poison, status):
    items = [*range(8), poison, *range(8, 15)]
    halvings = server.log.count("Halving a chunk")

    def shared_a_chunk():
        responses = at_once(lambda item: server.v1([item], pause=0.05), items)
        assert responses.pop(8).status_code == status
        assert [each.json() for each in responses] == [{"predictions": [n]} for n in range(15)]
        return server.log.count("Halving a chunk") > halvings

    server.wait_for(shared_a_chunk, "the bad request to share a chunk")


def test_out_of_memory_is_not_the_callers_problem(server):
    assert server.predict(["hungry"] * 64) == ["hungry"] * 64
    server.predict([0] * 2000)  # The budget recovers, for the tests that follow.


def test_each_caller_gets_its_own_parameters(server):
    answers = at_once(lambda n: server.predict([n], tell=n % 2 == 1, pause="0.02")[0], range(16))
    assert answers[::2] == list(range(0, 16, 2))
    assert [answer["item"] for answer in answers[1::2]] == list(range(1, 16, 2))
    assert {item % 2 for answer in answers[1::2] for item in answer["chunk"]} == {1}


def test_an_item_of_the_wrong_type_is_named(typed_probe, server):
    response = server.v1(["a", 1, None])
    assert (response.status_code, response.json()["code"]) == (400, "invalid_input")
    assert "[2]: expected text or a whole number or a number or an upload" in response.text


def test_bytes_go_both_ways(server):
    content = bytes(range(255, -1, -1))
    encoded = base64.b64encode(content).decode()
    assert server.predict(["bytes", {"b64": encoded}]) == [{"b64": "/w=="}, {"b64": encoded}]
    if hasattr(server, "send"):
        assert server.send({"binData": encoded}).json()["binData"] == encoded
    else:
        headers = {"content-type": "application/octet-stream"}
        response = server.post("/predictions/{}", content=content, headers=headers)
        assert response.json() == {"b64": encoded}


def test_text_is_unchanged(server):
    texts = ["é", "e\u0301", "日本語", "🙂", "\u202eabc", "a\0b", " \r\n", "", "1", "null"]
    assert server.predict(texts) == texts


def test_what_json_has_no_number_for_is_null(server):
    assert server.predict(["nan", float("nan"), float("-inf"), 0.5]) == [None, None, None, 0.5]


@pytest.mark.parametrize(
    ("word", "status", "code", "text"),
    [
        ("drop", 500, "model_failed", "Return a list with one answer for each item"),
        ("circular", 500, "model_failed", "a value that holds itself"),
        ("object", 500, "model_failed", "a value of type object"),
        ("raise", 500, "model_failed", "predict raised RuntimeError. The server's log has more"),
        ("refuse", 400, "invalid_input", "not that: é"),
    ],
)
def test_a_failing_handler_is_explained_and_its_worker_lives(server, word, status, code, text):
    pid = server.predict([0], tell=True)[0]["pid"]
    response = server.v1([word, 1])
    assert (response.status_code, response.json()["code"]) == (status, code)
    assert text in response.json()["error"]
    assert "x-injected" not in response.headers
    assert "Traceback" not in response.text
    assert server.predict([0], tell=True)[0]["pid"] == pid
    if word == "raise":
        assert "says no" not in response.text
        server.wait_for(lambda: "in obey" in server.log, "the traceback")
        assert "\n[PID]1\n" not in server.log


@pytest.mark.parametrize(
    ("instances", "parameters", "status", "code", "text"),
    [
        ([0], {"paws": 1}, 400, "invalid_input", 'Did you mean "pause"?'),
        ([0], {"pause": "long"}, 400, "invalid_input", "parameters.pause: expected a number"),
        ([0] * 5001, {}, 413, "too_large", "max_items is 5,000"),
        (["a" * 20_000_000], {}, 413, "too_large", "max_body_bytes"),
    ],
    ids=["unknown", "ill-typed", "items", "bytes"],
)
def test_errors_have_a_status_a_code_and_a_cause(server, instances, parameters, status, code, text):
    if text == "max_body_bytes" and hasattr(server, "call"):
        pytest.skip("gRPC's own limit of 4 MB comes first")
    response = server.v1(instances, **parameters)
    assert (response.status_code, response.json()["code"]) == (status, code)
    assert text in response.json()["error"]


def test_a_library_may_fork_a_pool_in_predict(server):
    pid = server.predict([0], tell=True)[0]["pid"]
    assert at_once(server.predict, [["fork"], [1], ["fork"]]) == [[[1, 2]], [1], [[1, 2]]]
    assert server.predict([0], tell=True)[0]["pid"] == pid


def test_a_hook_gets_the_requests_id_and_headers(server, host):
    sent = {"X-User": "Ann", "Authorization": "Bearer tenant-a", "X-Request-ID": "id-1"}
    response = ask(server, "request", sent)
    request = response.json()
    assert request["headers"].items() >= {name.lower(): sent[name] for name in sent}.items()
    assert not request["headers"].keys() & {"url_path", "explain", "body"}
    makes_its_own_id = host in JAVA_HOSTS
    assert request["id"] == (response.headers["x-request-id"] if makes_its_own_id else "id-1")


def test_a_repeated_header_is_joined_unless_the_host_keeps_only_the_last(server, host):
    if "seldon" in host:
        pytest.skip("its test client takes a dict of headers")
    sent = [("X-A", "1"), ("X-A", "2"), ("Cookie", "a=1"), ("Cookie", "b=2")]
    headers = ask(server, "request", sent).json()["headers"]
    expected = ("2", "b=2") if host in JAVA_HOSTS else ("1, 2", "a=1; b=2")
    assert (headers["x-a"], headers["cookie"]) == expected


def test_requests_with_different_headers_share_a_chunk_and_predict_tells_them_apart(server):
    body = {"instances": ["user"], "parameters": {"tell": True, "pause": 0.05}}
    users = [f"user-{number}" for number in range(16)]

    def shared_a_chunk():
        responses = at_once(lambda user: ask(server, body, {"x-user": user}), users)
        answers = [response.json()["predictions"][0] for response in responses]
        assert [answer["item"] for answer in answers] == users
        return max(len(answer["chunk"]) for answer in answers) > 1

    server.wait_for(shared_a_chunk, "two users to share a chunk")


def test_a_handler_answers_with_any_error_status_and_harms_no_other_request(server, host):
    pid = server.predict([0], tell=True)[0]["pid"]
    statuses = [400, 401, 403, 413, 500]  # These have a gRPC status of their own.
    if host != "seldon_grpc":
        statuses += [409, 422, 429, 499, 503, 507, 599]
    items = [1, *(f"status:{status}" for status in statuses), 2]
    first, *refusals, last = at_once(lambda item: server.v1([item], pause=0.01), items)
    assert [first.json(), last.json()] == [{"predictions": [1]}, {"predictions": [2]}]
    assert [each.status_code for each in refusals] == statuses
    for refusal in refusals:
        assert refusal.json()["code"] == "refused"
        assert refusal.json()["error"].endswith("not for you")
    assert server.predict([0], tell=True)[0]["pid"] == pid


@pytest.mark.parametrize(
    ("content", "content_type"),
    [("\xff\0", "image/png"), ("{ not json", "application/json"), ("\xe9", "text/x"), ("", "a/b")],
)
def test_a_response_is_sent_as_it_is_or_inside_json(server, host, content, content_type):
    headers = {"Cache-Control": "max-age=60", "X-Name": "café"}
    item = respond(content=content, content_type=content_type, headers=headers, status=201)
    content = content.encode("latin-1")
    in_json = {"b64": base64.b64encode(content).decode(), "content_type": content_type}
    assert server.predict([item, 1]) == [in_json, 1]
    assert server.predict([item], tell=True)[0]["item"] == in_json
    response = ask(server, item)
    if "seldon" in host:  # It can only answer with a message.
        assert response.json() == in_json
        return
    assert (response.status_code, response.content) == (201, content)
    assert response.headers.get_list("content-type") == [content_type]
    assert response.headers.get("x-name") == (None if host == "mms" else "café")
    forbids_caching = host in JAVA_HOSTS
    assert ("no-store" if forbids_caching else "max-age=60") in response.headers["cache-control"]


def test_a_batch_of_responses_gets_through_whatever_their_lengths(server, host):
    if "seldon" in host:
        pytest.skip("it sends a Response only inside a message")
    sizes = [0, *range(100, 1500, 100), 7_000_000]  # The last is over TorchServe's limit.
    kinds = ["a/" + "b" * number for number in range(1, 17)]
    items = [
        respond(content="\xff", repeat=size, content_type=kind, status=200 if size else 204)
        for size, kind in zip(sizes, kinds, strict=True)
    ]
    responses = at_once(lambda item: ask(server, item), items)
    assert [each.status_code for each in responses] == [204] + [200] * 15
    assert [each.headers["content-type"] for each in responses] == kinds
    assert [len(each.content) for each in responses] == sizes


def test_an_image_is_a_png(server, host):
    if "seldon" in host:
        pytest.skip("its test environment has no Pillow")
    response = ask(server, "image")
    assert response.headers["content-type"] == "image/png"
    image = Image.open(io.BytesIO(response.content), formats=["PNG"])
    assert (image.size, image.getpixel((0, 0))) == ((3, 2), (200, 100, 50))
    encoded = base64.b64encode(response.content).decode()
    assert server.predict(["image"]) == [{"b64": encoded, "content_type": "image/png"}]


def test_a_handlers_header_cannot_inject_another_or_change_the_framing(server):
    headers = {"X-A": "1\r\nX-Injected: 1", "Content-LENGTH": "0", "ts_stream_next": "true"}
    items = [1, *(respond(content="a", headers={name: headers[name]}) for name in headers)]
    healthy, *refusals = at_once(lambda item: ask(server, item), items)
    assert healthy.json() == 1
    for name, refusal in zip(headers, refusals, strict=True):
        assert (refusal.status_code, refusal.json()["code"]) == (500, "model_failed")
        assert f'the header "{name}"' in refusal.json()["error"]
        assert "x-injected" not in refusal.headers


def test_items_fail_one_by_one_if_the_caller_asks(server):
    items = [0, "refuse", "status:403", "raise", "object", 5]
    response = ask(server, {"instances": items, "on_error": "item"})
    assert response.json()["predictions"] == [0, None, None, None, None, 5]
    errors = response.json()["errors"]
    codes = {1: "invalid_input", 2: "refused", 3: "model_failed", 4: "model_failed"}
    assert [(each["index"], each["code"]) for each in errors] == list(codes.items())
    assert "not for you" in errors[1]["error"]
    assert "says no" not in response.text
    healthy = ask(server, {"instances": [1], "on_error": "item"})
    assert healthy.json() == {"predictions": [1], "errors": []}
    for misplaced in (
        ask(server, {"instances": [1], "on_error": "skip"}),
        server.v1([1], on_error="item"),
    ):
        assert misplaced.status_code == 400
        assert '"on_error"' in misplaced.json()["error"]


def test_parameters_go_beside_an_upload(typed_probe, server, host):
    upload = ("cat.jpg", b"\xff\0", "image/jpeg")
    if host == "seldon_grpc":
        pytest.skip("gRPC has no forms")
    if host == "seldon":  # It reads the form itself, as the fields of a message.
        fields = {"meta": json.dumps({"tags": {"parameters": {"tell": True}}})}
        response = server.post("/api/v1.0/predictions", files={"binData": upload}, data=fields)
        answer = response.json()["jsonData"]
    else:
        files = {"photo": upload}
        answer = server.post("/predictions/{}", files=files, data={"tell": "true"}).json()
    assert answer["item"] == {"b64": "/wA="}


def test_a_handlers_metric_is_published(server, host):
    server.predict([f"count:{host}"] * 3)

    def total():
        if host == "mms":  # It has no metrics endpoint.
            pattern, text = r"probe_counted_total\.Count:(\S+?)\|#\S*word:mms", server.log
        else:
            pattern = rf'(?m)^probe_counted_total{{.*word="{host}".*}} (\S+)'
            text = server.http.get(server.metrics_url or f"{server.url}/metrics").text
        return sum(map(float, re.findall(pattern, text)))

    assert server.wait_for(total, "the counter") == 3


def test_async_hooks_overlap_on_the_loop_that_load_ran_on(typed_probe, server):
    assert server.predict(["meet:12"] * 12) == ["meet:12"] * 12


def test_a_call_to_an_unknown_model_or_in_a_cycle_names_the_cause(typed_probe, server, host):
    unknown, cycle = (ask_for_error(server, f"call:{name}") for name in ("nobody", "model"))
    if host == "torchserve":  # It was started without call_url.
        assert "Give it as the setting call_url" in unknown["error"]
    else:
        assert unknown["code"] == "unknown_model"
        assert cycle["code"] == ("unknown_model" if host.startswith("seldon") else "call_cycle")


def ask_for_error(server, item):
    try:
        return server.v1([item]).json()
    except grpc.RpcError as error:
        return json.loads(error.details())


def test_a_call_reaches_another_model_on_multi_model_server(typed_probe, request):
    """test_lookups_and_calls.py has the built-in server and TorchServe."""
    mms = request.getfixturevalue("mms")
    other = {"url": "model.mar", "model_name": "other", "initial_workers": 1, "synchronous": True}
    assert mms.http.post(f"{mms.management_url}/models", params=other).is_success
    assert ask(mms, ["call:other"], {"X-User": "ada"}).json() == ["ada"]


def test_a_lookup_that_hangs_fails_alone_and_costs_no_worker(typed_probe, request):
    def send(server, item):
        try:
            response = server.v1([item])
        except grpc.RpcError as error:
            return error.code(), json.loads(error.details())
        return response.status_code, response.json()

    def hang(server):
        pid, cancelled = server.predict([0], tell=True)[0]["pid"], server.predict(["cancelled"])[0]
        (status, error), *others = at_once(lambda item: send(server, item), ["wait for ever", 1, 2])
        assert status in (504, grpc.StatusCode.DEADLINE_EXCEEDED)
        assert error["code"] == "deadline_exceeded"
        assert others == [(200, {"predictions": [1]}), (200, {"predictions": [2]})]
        server.wait_for(lambda: server.predict(["cancelled"])[0] > cancelled, "the cancellation")
        assert server.predict([0], tell=True)[0]["pid"] == pid

    # The hosts wait for their deadlines side by side.
    at_once(hang, [request.getfixturevalue(host) for host in EVERY_HOST])
