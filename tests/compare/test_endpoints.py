"""`surehand compare` between two URLs."""

import json
import socket
import threading

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from surehand.compare import sides
from surehand.compare.answers import read_answers
from surehand.compare.endpoints import endpoint_url
from surehand.core.errors import SetupError
from surehand.core.protocol.messages import Part

BUSY = (503, "loading", {"retry-after": "1"})
TEXT = {"content-type": "text/plain"}
CSV = {"content-type": "text/csv"}


def v2(data, shape, **more):
    output = {"name": "y", "datatype": "FP32", "shape": shape, "data": data}
    return {"model_name": "m", "outputs": [output], **more}


def test_a_constant_does_not_agree_with_small_numbers_that_vary(stub, compare):
    result = compare(stub(lambda body: body[0] / 10_000), stub(lambda _: 0.0), "--json")
    assert (result.status, result.json["agreeing"]) == (1, 0)


def test_an_explanation_is_not_compared_with_a_prediction(stub, compare):
    old = stub()
    result = compare(f"{old.base}/explanations/m", old.base, "--model", "m")
    assert (result.status, "full URL" in result.err) == (2, True)


def test_the_report_has_agreement_errors_latency_and_the_differences(stub, compare):
    new = stub(lambda body: {b"b": b"other", b"c": (500, b"it broke")}.get(body, body))
    result = compare(stub(), new)
    assert result.status == 1
    assert 'line 2: "b"\n  OLD  "b"\n  NEW  "other"\n' in result.out
    assert 'line 3: "c"\n  OLD  "c"\n  NEW  error: 500 it broke\n' in result.out
    assert result.out.endswith("Agreement: 50% (2 of 4), which is under the required 99.5%.\n")
    assert result.out.count(" ms") == 4
    result = compare(stub(), new, "--agreement", "50", "--json")
    assert (result.status, result.json["passed"], result.json["identical"]) == (0, True, 2)
    assert [result.json[side]["errors"] for side in ("old", "new")] == [0, 1]
    assert [each["sample"] for each in result.json["differences"]] == ["line 2", "line 3"]


@pytest.mark.parametrize(
    ("old", "new", "agrees"),
    [
        (b'{\n  "a": 0.5\n}', b'{"a":0.501}', True),
        (b"hello", b'"hello"', True),
        (b"\xff\x00", b"\xff\x00", True),
        (b"\xff\x00", b"\xff\x01", False),
        ((200, b"3.10", TEXT), (200, b"3.1", TEXT), False),
        (b"[1.0, NaN]", b"[1.0, NaN]", False),
        ((200, b"0.1234567,a\r\n", CSV), (200, b"0.1234568,a\n", CSV), True),
        ((200, b"100\n", CSV), (200, b"101\n", CSV), False),
        ((200, b"0.1,nan", CSV), (200, b"0.1,nan", CSV), False),
        ([1, 2], [1, 2, 3], False),
        ((500, "no"), (500, "no"), False),
        ((500, "no"), "no", False),
        ({"predictions": [1, 2]}, {"predictions": [1]}, False),
        ({"predictions": [1]}, 1, False),
        ({"predictions": [100.0, 0.1]}, {"predictions": [100.0, 0.9]}, False),
        (*[{"predictions": [None], "errors": [{"index": 0}]}] * 2, False),
        ([{"label": "x", "score": 0.1}], [{"label": "x", "score": 0.9}], False),
        (v2([0.5], [1], id="a"), v2([0.5], [1], id="b", model_version="2"), True),
        (v2([9.0, 0.0, 0.4, 0.6], [2, 2]), v2([9.0, 0.0, 0.6, 0.4], [2, 2]), False),
        (v2([1.0, 2.0], [2]), v2([1.0, 2.0], [1, 2]), False),
        (v2([1.0, 2.0], [-1]), v2([1.0, 3.0], [-1]), False),
    ],
)
def test_which_responses_agree(stub, compare, old, new, agrees):
    servers = (stub(lambda body, x=x: x if body == b"a" else body) for x in (old, new))
    result = compare(*servers, "--json", samples=["a", "b"])
    assert (result.status, result.json["agreeing"]) == ((0, 2) if agrees else (1, 1))


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ((500, "no"), (500, "no"), "OLD (URL) failed on every sample"),
        (b"NaN", b"NaN", "holds NaN"),
        ([None], [None], "empty or null"),
        (b"", b"", "empty or null"),
        (*[(200, b"<p>Log in", {"content-type": "text/html"})] * 2, "one web page"),
        (1, (404, "no such model"), "--model"),
        (1, (401, "who?"), "Put its key in SUREHAND_NEW_API_KEY"),
        (1, (502, "bad gateway"), "does not answer: 502"),
        (1, BUSY, "does not answer: 503"),
    ],
)
def test_what_cannot_be_compared_has_its_own_status(stub, compare, monkeypatch, old, new, message):
    monkeypatch.setattr(sides, "_BUSY_SECONDS", 0)
    old = stub(lambda _, answer=old: answer)
    result = compare(old, stub(lambda _: new))
    assert (result.status, result.out) == (2, "")
    assert message in result.err.replace(old.url, "URL")


def test_a_new_side_that_fails_every_sample_disagrees(stub, compare):
    result = compare(stub(), stub(lambda _: (503, "Prediction failed")), "--json")
    assert (result.status, result.json["new"]["median_ms"]) == (1, None)


def test_a_side_that_is_not_there_is_found_before_any_sample_is_sent(stub, compare):
    old = stub()
    with socket.create_server(("127.0.0.1", 0)) as closed:
        address = f"127.0.0.1:{closed.getsockname()[1]}"
    result = compare(old, f"http://me:hunter2@{address}/predictions/m?token=hunter2")
    assert (result.status, old.posts) == (2, [])
    assert f"NEW (http://{address}/predictions/m) cannot be reached" in result.err
    assert "hunter2" not in result.err


def test_a_side_that_hangs_is_given_up_on(stub, compare):
    release = threading.Event()
    hanging = stub(lambda _: release.wait(60))
    result = compare(hanging, stub(), "--timeout", "0.3", samples=["a"])
    release.set()
    assert result.status == 2
    assert "no answer in 0.3 s" in result.err


def test_a_busy_side_is_asked_again(stub, compare, monkeypatch):
    monkeypatch.setattr(sides, "_BUSY_SECONDS", 0)
    replies = iter([BUSY, (429, "full")])
    assert compare(stub(), stub(lambda body: next(replies, body))).status == 0


def test_answers_have_limits(stub, compare, monkeypatch):
    monkeypatch.setattr(sides, "MAX_ANSWER_BYTES", 20)
    assert "over 20 bytes" in compare(stub(lambda _: b"x" * 21), stub()).err
    monkeypatch.setattr(sides, "MAX_KEPT_BYTES", 3)
    assert "Give fewer samples" in compare(stub(), stub()).err


@pytest.mark.parametrize(
    ("flags", "samples", "message"),
    [
        ([], [""], "has no items"),
        ([], "absent.txt", "No such file"),
        (["--agreement", "0.99"], ["a"], "percentage"),
        (["--content-type", "a/b\r\nc: d"], ["a"], "text/csv"),
        (["--set", "precision=int8"], ["a"], "both sides are servers"),
        (["--new-set", "precision=int8"], ["a"], "NEW is a server"),
    ],
)
def test_a_mistake_is_not_a_disagreement(stub, compare, flags, samples, message):
    result = compare(stub(), stub(), *flags, samples=samples)
    assert result.status == 2
    assert message in result.err


def test_each_key_goes_only_to_its_own_side_and_is_never_printed(stub, compare, monkeypatch):
    monkeypatch.setenv("SUREHAND_OLD_API_KEY", "the-old-key\n")
    monkeypatch.setenv("SUREHAND_API_KEY", "another-key")
    elsewhere = stub()
    moved = (307, "", {"location": elsewhere.url})
    old = stub(lambda body: moved if body == b"a" else old.seen[-1].headers["authorization"])
    new = stub()
    result = compare(old, new)
    assert {each.headers["authorization"] for each in old.seen} == {"Bearer the-old-key"}
    assert not any("authorization" in each.headers for each in new.seen)
    assert elsewhere.seen == []
    assert "Bearer [key]" in result.out
    assert "the-old-key" not in result.out + result.err


def test_differences_are_safe_bounded_and_show_the_part_that_differs(stub, compare):
    def answering(end):
        return stub(lambda _: {"same": [0.5] * 500, "text": "x" * 5000 + end})

    samples = [f"\x1b[2J\x9b\u202e{number}" + "y" * 5000 for number in range(30)]
    result = compare(answering("\x1b]0;old\x07"), answering("new"), samples=samples)
    assert result.out.replace("\n", "").isprintable()
    assert len(result.out) < 5000
    assert f'at   ["text"][4980:]\n  OLD  "{"x" * 20}\\u001b' in result.out
    assert "And 20 more differ" in result.out


def test_nulls_and_an_answer_that_never_varies_are_pointed_out(stub, compare):
    result = compare(*[stub(lambda _: {"label": "a", "score": None})] * 2)
    assert "may stand for NaN: 4" in result.out
    assert "the same answer" in result.out


@pytest.mark.parametrize(
    ("path", "line", "body"),
    [
        ("/predictions/m/2.0", "héllo", "héllo"),
        ("/invocations?model_name=m", "[1, 2]", "[1, 2]"),
        ("/team/news", '{"a": 1}', '{"a": 1}'),
        ("/v1/models/m:predict", "[1, 2]", '{"instances": [[1, 2]]}'),
        ("/v1/models/m:predict", '{"instances": [1]}', '{"instances": [1]}'),
        ("/v2/models/m/infer", '{"inputs": [1]}', '{"inputs": [1]}'),
    ],
)
def test_a_sample_is_sent_as_its_route_needs(stub, compare, path, line, body):
    server = stub()
    assert compare(server.base + path, server.base + path, samples=[line]).status == 0
    assert {(each.path, each.body.decode()) for each in server.posts} == {(path, body)}


def test_a_list_is_one_item_for_a_handler(stub, compare):
    old, new = stub(), stub(pages={"/v2/models/m": {"schema": {}}})
    assert compare(old, new, samples=["[1, 2]"]).status == 0
    assert old.posts[0].body == new.posts[0].body == b'{"instances": [[1, 2]]}'


def test_a_folder_has_a_body_in_each_file(stub, compare, tmp_path):
    folder, server = tmp_path / "bodies", stub()
    (folder / "cats").mkdir(parents=True)
    assert "has no files" in compare(server, server, samples=folder).err
    files = {"a.json": b"[1]\r\n", "cats/b.PNG": b"\x89PNG", "c": b"c", ".DS_Store": b"no"}
    for name, content in files.items():
        (folder / name).write_bytes(content)
    assert compare(server, stub(), samples=folder).status == 0
    assert {(each.headers["content-type"], each.body) for each in server.posts} == {
        ("application/json", b"[1]\r\n"),
        ("image/png", b"\x89PNG"),
        ("application/octet-stream", b"c"),
    }
    compare(stub(), server, "--content-type", "", samples=folder)
    assert "content-type" not in server.posts[-1].headers
    compare(*[f"{server.base}/v1/models/m:predict"] * 2, samples=folder)
    assert json.loads(server.posts[-1].body) == {"instances": [{"b64": "iVBORw=="}]}
    assert "whole request" in compare(*[f"{server.base}/v2/models/m/infer"] * 2, samples=folder).err


@pytest.mark.parametrize(
    ("listed", "other", "flags", "path"),
    [
        (["news"], "/predictions/m", [], "/predictions/news"),
        (["m", "news"], "/v1/models/m:predict", [], "/v1/models/m:predict"),
        (["m", "news"], "/predictions/m", ["--model", "news/2.0"], "/predictions/news/2.0"),
        (None, "/predictions/m", [], "/predictions/m"),
        (None, "/invocations", [], "/invocations"),
        (["a", "b"], "/predictions/m", [], None),
    ],
)
def test_a_base_url_finds_its_model(stub, compare, listed, other, flags, path):
    server = stub(pages={"/v1/models": {"models": listed}} if listed else {})
    result = compare(f"{server.base}/", stub().base + other, *flags)
    assert {each.path for each in server.posts} == ({path} if path else set())
    assert result.status == 0 if path else 'serves "a", "b". Choose one' in result.err


@pytest.mark.parametrize(
    ("text", "is_server"),
    [
        ("HTTP://host:8080", True),
        ("https://host/predictions/news/2.0", True),
        ("https://host/predictions/bert.base", True),
        ("https://host/team/v1/models/news:predict", True),
        ("https://host/predictions/news.mar?signature=1", False),
        ("https://host/models/model.TAR.GZ", False),
        ("https://host/news.onnx", False),
        ("s3://bucket/predictions/news", False),
        ("news.py:News", False),
    ],
)
def test_a_url_is_a_servers_or_a_files(text, is_server):
    assert bool(endpoint_url(text)) is is_server


@pytest.mark.parametrize(
    "text", ["localhost:8080/predictions/m", "http://", "http://a:b", "http://a:99999"]
)
def test_a_bad_url_is_refused(text):
    with pytest.raises(SetupError):
        endpoint_url(text)


JSON_VALUES = st.recursive(
    st.none() | st.integers(-1, 3) | st.floats() | st.sampled_from(["FP32", "BYTES"]), st.lists
)
TENSORS = st.fixed_dictionaries(
    {
        "name": st.just("y"),
        "datatype": st.sampled_from(["FP32", "BYTES", "BOOL", "?"]),
        "shape": st.lists(st.integers(-1, 2), max_size=3) | JSON_VALUES,
        "data": JSON_VALUES,
    }
)


@settings(max_examples=50)
@given(st.binary() | st.lists(TENSORS | JSON_VALUES, max_size=2))
def test_any_response_can_be_read(body):
    if isinstance(body, list):
        body = json.dumps({"model_name": "m", "outputs": body}).encode()
    assert isinstance(read_answers(Part(body)).items, list)
