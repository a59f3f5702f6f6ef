import gzip
import json
import sys
import zlib
from contextlib import suppress
from unittest.mock import patch
from urllib.parse import urlencode

import httpx
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from support.bodies import send as send_to
from support.strategies import json_values
from surehand import Client, Handler
from surehand.core.errors import InvalidInput, RequestError, TooLarge
from surehand.core.protocol import long_json
from surehand.core.protocol.bodies import URL_ENCODED, inflate
from surehand.core.protocol.decoding import HttpRequest, WireFormat, decode
from surehand.core.protocol.messages import Part
from surehand.core.protocol.v2 import ModelMetadata
from surehand.core.schema import text as json_text
from surehand.core.schema.signature import Interface
from surehand.core.settings import Settings
from surehand.server.forms import read_form

MODEL = ModelMetadata("m", Settings(max_items=50, max_body_bytes=300_000), Interface())
CONTENT_TYPES = [
    "",
    "application/json",
    "text/plain",
    "text/x; charset=nope",
    "image/png",
    URL_ENCODED,
]


def call(content, content_type="", route=WireFormat.PREDICTIONS, headers=None):
    return decode(HttpRequest(route, Part(content, content_type), headers or {}), MODEL)


@given(
    st.lists(json_values, max_size=4),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"]),
    st.sampled_from(["", "application/json", "Application/JSON; Charset=UTF-8", URL_ENCODED]),
    st.sampled_from([WireFormat.PREDICTIONS, WireFormat.V1, WireFormat.V1_OR_V2]),
)
def test_an_envelope_gives_its_items_however_it_is_written(items, encoding, content_type, route):
    text = json.dumps({"instances": items}, indent=1, ensure_ascii=False).replace("\n", "\r\n")
    decoded = call(f" {text}\n".encode(encoding), content_type, route)
    assert decoded.items == items
    assert json.loads(decoded.reply(items).body) == {"predictions": items}


tensors = st.lists(st.text(max_size=3), max_size=3).map(
    lambda texts: {"name": "x", "shape": [len(texts)], "datatype": "BYTES", "data": texts}
)
damaged_tensors = st.builds(
    lambda tensor, key, value: {**tensor, key: value},
    tensors,
    st.sampled_from(["name", "shape", "datatype", "data", "parameters"]),
    json_values,
)
v2_requests = st.fixed_dictionaries(
    {"id": st.just("1"), "inputs": st.lists(tensors | damaged_tensors, min_size=1, max_size=2)},
    optional={"parameters": json_values, "outputs": json_values},
)


@given(v2_requests, st.sampled_from([WireFormat.V1, WireFormat.V1_OR_V2]))
def test_a_v2_body_on_the_v1_route_is_answered_as_on_its_own(document, route):
    def outcome(route):
        try:
            decoded = call(json.dumps(document).encode(), route=route)
            return decoded.items, decoded.parameters, decoded.reply([1] * len(decoded.items))
        except RequestError as error:
            return error.status, str(error)

    assert repr(outcome(route)) == repr(outcome(WireFormat.V2))


@given(v2_requests, st.lists(json_values, max_size=2))
def test_instances_win_over_tensors_beside_them(document, items):
    content = json.dumps({"inputs": document["inputs"], "instances": items}).encode()
    headers = {"inference-header-content-length": "2"}
    assert call(content, route=WireFormat.V1, headers=headers).items == items


@given(
    st.binary(max_size=30)
    | (json_values | v2_requests).map(lambda value: json.dumps(value).encode()),
    st.sampled_from(CONTENT_TYPES),
    st.sampled_from(WireFormat),
    st.dictionaries(
        st.sampled_from(["content-encoding", "inference-header-content-length"]),
        st.sampled_from(["gzip", "br", "2", "-1", "²", ""]),
    ),
)
def test_any_request_is_items_or_a_4xx(content, content_type, route, headers):
    try:
        outcome = call(content, content_type, route, headers).items
    except RequestError as error:
        outcome = error.status
    assert isinstance(outcome, list) or outcome in (400, 413)


@pytest.mark.parametrize(
    ("content", "content_type", "message"),
    [
        (b"", "", "the body is empty"),
        (b'{"a": 1,}', "application/json", "line 1, column"),
        (b"[laughs] a good film", "", "send its Content-Type, such as text/plain"),
        (b'{"instances": "a"}', "", "Put even a single item in a list"),
        (b'{"instances": [], "parameters": []}', "", '"parameters" as an object'),
        (b'{"instances": [], "paramters": {}}', "", 'Did you mean "parameters"?'),
        (b"'{a:1}'", "", "cmd.exe"),
        (b'{"a": 1, // one\n}', "", "Remove the comment"),
        (b"```json\n[1]\n```", "application/json", "Markdown fence"),
        (b"[1,\n]", "", "comma"),
        (b"{a:1}", "", "a shell may have removed them"),
        (b"{'a': 1}", "", "straight double quotes"),
        (b'{"a": 1}\n{"a": 2}', "", "put several in a list"),
        (b" [1]\n\x0c", "", "Extra data (line 2, column 1)"),
        (b'{"a": [1', "", "ends too soon"),
        (b"request.json", "application/json", 'at "request.json"'),
        (b"--b\r\n", "application/json", "multipart form"),
        (b"\xff\xfe{", "application/json", "--data-binary"),
        (b"[]", "application/json; charset=punycode", "unknown charset"),
        pytest.param(b"1" * 5000, "application/json", "too many digits", id="digits"),
    ],
)
def test_an_unreadable_request_is_told_why(content, content_type, message):
    with pytest.raises(InvalidInput) as refusal:
        call(content, content_type)
    assert message in str(refusal.value)


@pytest.mark.parametrize(
    ("content", "headers", "message"),
    [
        (b"[" * 101 + b"]" * 101, {}, "nested more than 100"),
        (b"[" * 100_000, {}, "nested more than 100"),
        (json.dumps([0] * 51).encode(), {}, "max_items is 50"),
        (
            json.dumps({"instances": [], "parameters": dict.fromkeys(range(1001))}).encode(),
            {},
            "1,000 parameters",
        ),
        (b" " * 300_001, {}, "max_body_bytes"),
        (gzip.compress(b" " * 50_000_000), {"content-encoding": "gzip"}, "max_body_bytes"),
    ],
    ids=["deep", "deeper", "items", "parameters", "bytes", "inflated"],
)
def test_past_a_limit_is_a_413(content, headers, message):
    with pytest.raises(TooLarge, match=message):
        call(content, headers=headers)


@pytest.mark.parametrize("padding", [b"", b"0," * 135_000], ids=["short", "long"])
@pytest.mark.parametrize("around", [1, 50, 99])
def test_the_nesting_limit_is_exact(padding, around):
    def nested(levels):
        inner = levels - around - 1
        return b"[" * (around + 1) + padding + b"[" * inner + b"0" + b"]" * levels

    assert len(call(nested(100)).items) == 1
    with pytest.raises(TooLarge, match="nested"):
        call(nested(101))


@given(st.lists(st.binary(max_size=20), min_size=1, max_size=4))
def test_each_kind_of_compression_gives_the_bytes_back(pieces):
    whole, bare = b"".join(pieces), zlib.compressobj(wbits=-15)
    for content, encoding in [
        (b"".join(map(gzip.compress, pieces)), "GZIP"),
        (zlib.compress(whole), "deflate"),
        (bare.compress(whole) + bare.flush(), "deflate"),
    ]:
        assert inflate(content, encoding, MODEL.settings) == whole
        with pytest.raises(InvalidInput, match="cut short"):
            inflate(content[:-1], encoding, MODEL.settings)


def test_a_long_form_value_is_unescaped_whole():
    for start in (b"", b"a", b"aa"):
        form = read_form(Part(b"data=" + start + b"%41" * 50_000, URL_ENCODED))
        assert form == {"data": Part(start + b"A" * 50_000)}


fields = st.dictionaries(
    st.text("abé &=%+", min_size=1, max_size=5), st.binary(max_size=20), min_size=1
)


@given(fields)
def test_forms_give_back_the_bytes_that_went_in(fields):
    assert read_form(Part(urlencode(fields).encode(), URL_ENCODED)) == {
        name: Part(value) for name, value in fields.items()
    }
    files = {name: ("f", value, "image/png") for name, value in fields.items()}
    request = httpx.Request("POST", "http://127.0.0.1/", files=files)
    assert read_form(Part(request.read(), request.headers["content-type"])) == {
        name: Part(value, "image/png") for name, value in fields.items()
    }


PIECES = [
    b"--b",
    b"--",
    b"\r\n",
    b"\n",
    b"Content-Disposition: form-data",
    b'; name="a"',
    b"; name*=\xff",
    b"x",
    b":",
]


def test_any_multipart_body_is_fields_or_a_400():
    forms = []

    @given(st.lists(st.sampled_from(PIECES), max_size=14).map(b"".join))
    @example(b'--b\r\nContent-Disposition: form-data; name="a"\r\n\r\nx\r\n--b--')
    def read(content):
        with suppress(InvalidInput):
            forms.append(read_form(Part(content, "multipart/form-data; boundary=b")))

    read()
    assert {"a": Part(b"x")} in forms
    assert all(forms)


def test_a_form_cannot_repeat_a_name_or_grow_without_bound():
    with pytest.raises(InvalidInput, match="twice"):
        read_form(Part(b"data=1&data=2", URL_ENCODED))
    with pytest.raises(TooLarge):
        read_form(Part(b"a=1&" * 2000, URL_ENCODED))


@pytest.mark.parametrize("content", [b"\xff\xd8\xff=&=", b"I rate it 2+2=4 & more", b'{"a=": 1}'])
def test_what_curl_calls_a_form_is_one_only_if_it_starts_with_a_field(content):
    assert read_form(Part(content, URL_ENCODED)) is None


@pytest.mark.parametrize("start", [b"[", b'{"id": 1, "instances": ['])
def test_a_long_list_is_refused_at_the_limit_without_reading_on(start):
    with pytest.raises(TooLarge, match="max_items is 50"):
        call(start + b"[1]," * 70_000 + b"never reached")


@given(
    json_values,
    st.sampled_from([None, 1]),
    st.integers(0, 60),
    st.sampled_from(["", ",", "]", "}", " 1"]),
)
def test_a_long_document_reads_as_a_short_one_does(value, indent, cut, extra):
    def outcome(text):
        try:
            return call(text.encode(), "application/json").items
        except InvalidInput as error:
            # Python 3.13 has words of its own for a trailing comma.
            return str(error) if sys.version_info < (3, 13) else None

    for document in (value, {"a": value, "instances": [value, value]}):
        text = json.dumps(document, indent=indent)
        for variant in (text, text[:cut] + extra + text[cut:], text + extra):
            short = outcome(variant)
            for window in (4, 32, 1024):
                with patch.multiple(long_json, LONG=0, _NARROWEST=4, _WIDEST=window):
                    assert outcome(variant) == short


@given(st.lists(st.text('\\"[{a', max_size=6), min_size=1, max_size=4), st.integers(1, 7))
def test_brackets_in_text_do_not_count_as_lists_or_objects(texts, window):
    content = json.dumps([[each] for each in texts]).encode()
    with patch.multiple(json_text, MAX_OBJECTS=len(texts) + 1, _WINDOW=window):
        assert len(call(content).items) == len(texts)
        with pytest.raises(TooLarge, match="lists and objects"):
            call(content[:-1] + b",{}]")


def test_parameters_in_one_field_beside_an_upload_get_the_cure():
    class Resize(Handler):
        def predict(self, files: list[bytes], width: int = 1, **more):
            return [[width, list(more)]] * len(files)

    client, files = Client(Resize), {"data": b"a"}
    with pytest.raises(InvalidInput, match="-F width=VALUE"):
        send_to(client, files=files, data={"parameters": '{"width": 5}'})
    assert send_to(client, files=files, data={"width": "5", "parameters": "x"}) == [
        5,
        ["parameters"],
    ]
