"""The routes on which the body names the model, on one server with plain handlers."""

import gzip
import json
import re
import socket
import time
from types import SimpleNamespace

import pytest
from check.samples import archive

import surehand
from support.servers import REPO, SUREHAND, running
from surehand.core.errors import SetupError
from surehand.core.tasks import tasks_of
from surehand.server.dialects import ClassicDialect
from surehand.server.routes import matching_routes

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
HI = [{"role": "user", "content": "Good morning to you"}]
GUIDE = (REPO / "docs/guides/openai.md").read_text()
PARROT, STREAMING_PARROT = re.findall(r"(?ms)^```python\n(.*?)^```", GUIDE)
WORDS = """
import surehand

@surehand.serves("chat", "completions")
class Words(surehand.StreamHandler):
    def stream(self, item):
        words = (item if isinstance(item, str) else item[-1]["content"]).split()
        for word in words:
            if word == "fail":
                raise surehand.InvalidInput("not that word")
            yield 3 if word == "number" else word.upper()
        if "weather" in words:
            yield {"role": "assistant", "tool_calls": [{"function": {"name": "forecast"}}]}
        yield surehand.Done(usage=surehand.Usage(2, len(words), "length"))
"""
LATE = """
import os, time, surehand

class Late(surehand.Handler):
    def load(self, model_dir, device):
        while not os.path.exists(os.environ["GATE"]):
            time.sleep(0.01)

    def predict(self, items):
        return items
"""


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """`while_loading` has its answers from the time when the model "late" had not loaded."""
    store, gate = tmp_path_factory.mktemp("store"), tmp_path_factory.mktemp("gate") / "gate"
    archive(store / "parrot", handler=PARROT, yaml="surehand: {max_body_bytes: 1000}")
    archive(store / "words", handler=WORDS, yaml="surehand: {max_body_bytes: 500000, max_items: 9}")
    archive(store / "late", handler=LATE)
    command = [*SUREHAND, "serve", store, "--port", "0", "--set", "timeout=2"]
    with running(command, env={"SUREHAND_API_KEY": "key", "GATE": str(gate)}) as server:
        server.http.headers["authorization"] = "Bearer key"
        server.wait_for(lambda: server.log.count("Serving ") == 2, "two models")
        server.url = re.search(r"Serving \S+ at (\S+)", server.log)[1]
        server.while_loading = {
            name: server.post(COMPLETIONS, json={"model": name, "prompt": "a"}).status_code
            for name in ("words", "late", "any")
        }
        gate.touch()
        server.wait_for(lambda: "Serving late" in server.log, "the last model")
        yield server


def refusal(response):
    error = response.json()["error"]
    assert set(error) == {"message", "type", "param", "code"}
    assert response.headers["x-request-id"]
    return response.status_code, error["message"]


def events(response):
    assert response.headers["content-type"].startswith("text/event-stream")
    *lines, done = (line.removeprefix("data: ") for line in response.text.split("\n\n") if line)
    assert done == "[DONE]"
    return [json.loads(line) for line in lines]


@pytest.mark.parametrize("path", [CHAT, f"/openai{CHAT}/"])
def test_the_guides_handler_answers_a_chat_and_is_counted(server, path):
    before = server.metric("requests_total", model="parrot", code="ok")
    body = {"model": "parrot", "messages": HI, "max_tokens": 2, "temperature": 0.7}
    response = server.post(path, json=body, headers={"x-request-id": "mine"})
    reply = response.json()
    assert reply["choices"][0]["message"] == {"role": "assistant", "content": "Good morning"}
    assert (reply["model"], reply["usage"]) == ("parrot", None)
    assert response.headers["x-request-id"] == "mine"
    assert server.metric("requests_total", model="parrot", code="ok") == before + 1


@pytest.mark.parametrize("name", ["words", "words/1.0", "gpt-4o", "org/model", None])
def test_the_one_model_for_a_task_answers_to_any_name(server, name):
    reply = server.post(COMPLETIONS, json={"model": name, "prompt": "a b"}).json()
    assert (reply["model"], reply["choices"][0]["text"]) == ("words", "AB")


@pytest.mark.parametrize(
    ("path", "name", "status", "said"),
    [
        (CHAT, "gpt-4o", 404, 'For chat, this server has "parrot", "words"'),
        (CHAT, None, 404, 'has no "model"'),
        (CHAT, "late", 400, 'model "late" does not do chat'),
        (CHAT, 3, 400, "as text"),
        (COMPLETIONS, "parrot", 400, "does not do completions"),
        ("/v1/embeddings", "words", 404, "only chat and completions. Serve an embedding model"),
        (COMPLETIONS, "words/2.0", 404, 'no model "words/2.0"'),
        ("/openai/v1/responses", "words", 404, "no POST route"),
    ],
)
def test_a_name_that_fits_no_model_is_refused(server, path, name, status, said):
    found, message = refusal(server.post(path, json={"model": name}))
    assert (found, said in message) == (status, True), message


@pytest.mark.parametrize(
    ("path", "said"),
    [
        ("/chat/completions", "End the client's base URL with /v1"),
        ("/openai/embeddings/", "End the client's base URL with /v1"),
        ("/v1/responses", "POST to /v1/chat/completions"),
        ("/v1/audio/translations", "/v1/audio/transcriptions"),
        ("/v2/embed", "only rerank"),
        ("/v2/chat", "only rerank"),
    ],
)
def test_a_clients_route_that_is_not_served_says_what_to_use(server, path, said):
    found, message = refusal(server.post(path, json={"model": "parrot"}))
    assert (found, said in message) == (404, True), message


def test_a_server_of_classic_handlers_keeps_torchserves_404():
    registry = SimpleNamespace(default_dialect=ClassicDialect)
    [(route, _)] = matching_routes("POST", "/v1/responses")
    assert route.resolve(registry, {}) is None


def test_the_guides_streaming_handler_counts_its_words():
    names = {}
    exec(STREAMING_PARROT, names)
    *pieces, done = names["StreamingParrot"]().stream(HI, max_new_tokens=2)
    assert (pieces, done.usage) == (["Good ", "morning "], surehand.Usage(4, 2, "length"))


def test_no_model_answers_in_place_of_one_that_is_loading(server):
    assert server.while_loading == {"words": 200, "late": 503, "any": 503}


def test_the_key_is_needed(server):
    response = server.post(CHAT, json={}, headers={"authorization": "Bearer other"})
    assert refusal(response)[0] == 401
    assert response.json()["error"]["type"] == "authentication_error"


@pytest.mark.parametrize(
    ("encode", "headers"),
    [
        (lambda text: text.encode("utf-8-sig"), {}),
        (lambda text: text.encode("utf-16"), {"content-type": "application/json"}),
        (str.encode, {"content-type": "application/x-www-form-urlencoded"}),
        (lambda text: gzip.compress(text.encode()), {"content-encoding": "gzip"}),
        (lambda text: iter([text[:9].encode(), text[9:].encode()]), {}),
        (lambda text: text.encode() + b"\r\n" * 200_000, {}),
    ],
)
def test_a_body_is_read_however_it_is_sent(server, encode, headers):
    response = server.post(COMPLETIONS, content=encode('{"prompt": "på"}'), headers=headers)
    assert response.json()["choices"][0]["text"] == "PÅ"


@pytest.mark.parametrize(
    ("path", "content", "headers", "status", "said"),
    [
        (CHAT, b"", {}, 400, "empty"),
        (CHAT, b"[]", {}, 400, "JSON object"),
        (CHAT, b'{"model": ', {}, 400, "JSON"),
        (CHAT, b'{"model": "parrot"}' + b" " * 1000, {}, 413, "which is 1,000"),
        (CHAT, b" " * 500_001, {}, 413, "which is 500,000"),
        (CHAT, gzip.compress(b" " * 500_001), {"content-encoding": "gzip"}, 413, "500,000"),
        (COMPLETIONS, b'{"prompt": [' + b'"a",' * 100_000 + b"!", {}, 413, "max_items"),
    ],
    ids=range(7),
)
def test_a_bad_body_is_refused(server, path, content, headers, status, said):
    found, message = refusal(server.post(path, content=content, headers=headers))
    assert (found, said in message) == (status, True), message


def test_a_body_that_never_ends_is_refused_at_the_deadline(server):
    host, port = server.url.removeprefix("http://").split(":")
    head = f"POST {CHAT} HTTP/1.1\r\nHost: x\r\nx-api-key: key\r\nContent-Length: 9\r\n\r\n{{"
    with socket.create_connection((host, int(port)), timeout=30) as connection:
        connection.sendall(head.encode())
        assert connection.recv(1000).startswith(b"HTTP/1.1 504")


def test_a_stream_has_each_piece_then_the_reason_and_the_usage(server):
    body = {"model": "words", "messages": HI, "stream_options": {"include_usage": True}}
    *chunks, last = events(server.post(CHAT, json={**body, "stream": True}))
    choices = [each["choices"][0] for each in chunks]
    assert [each["delta"].get("content") for each in choices] == [
        *("GOOD", "MORNING", "TO", "YOU", None)
    ]
    assert choices[-1]["finish_reason"] == "length"
    assert last["usage"] == {"prompt_tokens": 2, "completion_tokens": 4, "total_tokens": 6}
    assert server.post(CHAT, json=body).json()["usage"] == last["usage"]


def test_a_stream_may_end_with_a_tool_call(server):
    body = {"model": "words", "messages": [{"role": "user", "content": "the weather"}]}
    whole = server.post(CHAT, json=body).json()["choices"][0]["message"]
    streamed = events(server.post(CHAT, json={**body, "stream": True}))[-2]["choices"][0]["delta"]
    assert whole["content"] == "THEWEATHER"
    for message in (whole, streamed):
        assert message["tool_calls"][0]["function"] == {"name": "forecast", "arguments": "{}"}


def test_the_time_for_sending_the_body_counts_as_the_requests_own(server):
    def slowly():
        yield b'{"prompt": '
        time.sleep(0.2)
        yield b'"a"}'

    timing = server.post(COMPLETIONS, content=slowly()).headers["server-timing"]
    assert float(timing.rpartition("total;dur=")[2]) > 50


def test_a_handler_that_does_not_stream_sends_one_chunk(server):
    chunks = events(server.post(CHAT, json={"model": "parrot", "messages": HI, "stream": True}))
    deltas = [each["choices"][0]["delta"] for each in chunks]
    assert deltas == [{"role": "assistant", "content": HI[0]["content"]}, {}]


@pytest.mark.parametrize(
    ("word", "status", "said"), [("fail", 400, "not that word"), ("number", 500, "does not fit")]
)
def test_a_failure_has_its_status_until_the_first_chunk_and_is_then_an_event(
    server, word, status, said
):
    for body in ({"prompt": word, "stream": True}, {"prompt": f"a {word}"}):
        found, message = refusal(server.post(COMPLETIONS, json=body))
        assert (found, said in message) == (status, True), message
    first, last = events(server.post(COMPLETIONS, json={"prompt": f"a {word} b", "stream": True}))
    assert first["choices"][0]["text"] == "A"
    assert said in last["error"]["message"]


def test_a_stream_with_no_pieces_is_an_empty_text(server):
    assert server.post(COMPLETIONS, json={"prompt": ""}).json()["choices"][0]["text"] == ""


def test_the_model_list_suits_both_protocols(server):
    listed = server.get("/v1/models").json()
    assert listed == server.get("/openai/v1/models").json()
    assert listed["models"] == [each["id"] for each in listed["data"]]
    assert listed["models"] == ["late", "parrot", "words"]
    assert server.get("/openai/v1/models/late").json() == listed["data"][0]
    assert refusal(server.get("/openai/v1/models/other"))[0] == 404
    assert {CHAT, COMPLETIONS, "/v1/models"} <= set(server.get("/openapi.json").json()["paths"])


def test_a_subclass_inherits_the_tasks_unless_it_names_its_own():
    class Inherits(surehand.TextGenerator): ...

    @surehand.serves("chat")
    class Names(surehand.TextGenerator): ...

    @surehand.serves()
    class Declines(Names): ...

    handlers = [
        cls.__new__(cls) for cls in (Inherits, Names, Declines)
    ]  # None has a chat template.
    assert list(map(tasks_of, handlers)) == [{"completions"}, {"chat"}, set()]


@pytest.mark.parametrize(
    ("task", "said"), [("chat/completions", "are: chat, completions"), (surehand.Handler, "names")]
)
def test_serves_refuses_what_is_not_a_task(task, said):
    with pytest.raises(SetupError, match=said):
        surehand.serves(task)


def test_serves_refuses_a_method():
    with pytest.raises(SetupError, match="above the handler's class"):
        surehand.serves("chat")(surehand.Handler.predict)
