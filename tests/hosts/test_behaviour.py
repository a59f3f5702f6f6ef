"""What a handler can count on, whichever host runs it.

`make test-hosts` runs this on one archive and all four hosts. `make test` runs it on the servers
that the other tests here have started.
"""

import base64

import pytest

from support.servers import at_once

EVERY_HOST = ["built_in", "torchserve", "mms", "seldon", "seldon_grpc"]
ALREADY_RUNNING = ["built_in", "torchserve", "plain_torchserve", "kserve_model"]


def pytest_generate_tests(metafunc):
    hosts = EVERY_HOST if metafunc.config.getoption("--every-host") else ALREADY_RUNNING
    metafunc.parametrize("server", hosts, indirect=True)


@pytest.fixture
def server(request):
    return request.getfixturevalue(request.param)


def test_a_process_loads_once_and_inherits_no_load(server):
    for answer in at_once(lambda _: server.predict(["loads"], tell=True)[0], range(16)):
        assert answer["item"] == [answer["pid"]]


def test_a_request_of_any_size_runs_in_chunks(server):
    answers = server.predict(list(range(1000)), tell=True)
    assert [answer["item"] for answer in answers] == list(range(1000))
    assert max(len(answer["chunk"]) for answer in answers) == 16


def test_concurrent_callers_share_chunks_and_get_their_own_answers(server):
    answers = at_once(lambda n: server.predict([n], tell=True, pause=0.1)[0], range(64))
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


def test_an_item_of_the_wrong_type_is_named(server, pytestconfig):
    if not pytestconfig.getoption("--every-host"):
        pytest.skip("the other tests here need a probe that takes anything")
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
        ("drop", 500, "model_failed", "predict got 2 items and returned 1 answer"),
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
