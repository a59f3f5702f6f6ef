import gzip
import json
from contextlib import suppress
from urllib.parse import urlencode

import httpx
import pytest
from hypothesis import given
from hypothesis import strategies as st

from support.strategies import json_values
from surehand.errors import InvalidInput, RequestError, TooLarge
from surehand.protocol.bodies import URL_ENCODED
from surehand.protocol.messages import Part
from surehand.protocol.routes import Request, Route, decode
from surehand.protocol.v2 import Endpoint
from surehand.schema.signature import Interface
from surehand.server.forms import read_form
from surehand.settings import Settings

MODEL = Endpoint("m", Settings(max_items=50, max_body_bytes=300_000), Interface())
CONTENT_TYPES = [
    "",
    "application/json",
    "text/plain",
    "text/x; charset=nope",
    "image/png",
    URL_ENCODED,
]


def call(content, content_type="", route=Route.PREDICTIONS, headers=None):
    return decode(Request(route, Part(content, content_type), headers or {}), MODEL)


@given(
    st.lists(json_values, max_size=4),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-32"]),
    st.sampled_from(["", "application/json", "Application/JSON; Charset=UTF-8", URL_ENCODED]),
    st.sampled_from([Route.PREDICTIONS, Route.V1, Route.V1_OR_V2]),
)
def test_an_envelope_gives_its_items_however_it_is_written(items, encoding, content_type, route):
    text = json.dumps({"instances": items}, indent=1, ensure_ascii=False).replace("\n", "\r\n")
    decoded = call(f" {text}\n".encode(encoding), content_type, route)
    assert decoded.items == items
    assert json.loads(decoded.reply(items).body) == {"predictions": items}


@given(
    st.binary(max_size=30) | json_values.map(lambda value: json.dumps(value).encode()),
    st.sampled_from(CONTENT_TYPES),
    st.sampled_from(Route),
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
        (b" " * 300_001, {}, "max_body_bytes"),
        (gzip.compress(b" " * 50_000_000), {"content-encoding": "gzip"}, "max_body_bytes"),
    ],
    ids=["deep", "deeper", "items", "bytes", "inflated"],
)
def test_past_a_limit_is_a_413(content, headers, message):
    with pytest.raises(TooLarge, match=message):
        call(content, headers=headers)


def test_at_the_nesting_limit_is_accepted():
    assert len(call(b"[[]," + b"[" * 99 + b"]" * 100).items) == 2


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


@given(st.lists(st.sampled_from(PIECES), max_size=14).map(b"".join))
def test_any_multipart_body_is_fields_or_a_400(content):
    with suppress(InvalidInput):
        assert read_form(Part(content, "multipart/form-data; boundary=b"))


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
            return str(error).partition("(")[0]

    for document in (value, {"a": value, "instances": [value, value]}):
        text = json.dumps(document, indent=indent)
        for variant in (text, text[:cut] + extra + text[cut:], text + extra):
            assert outcome(" " * 270_000 + variant) == outcome(variant)
