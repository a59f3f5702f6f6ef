"""Encodings, content types and compression, with one row for each way to send a body."""

import gzip
import time
import zlib

import pytest

from surehand.core.errors import InvalidInput
from surehand.core.protocol.bodies import inflate, read_body
from surehand.core.protocol.messages import Part
from surehand.core.schema.raw import to_python
from surehand.core.settings import Settings


def read(content, content_type):
    return to_python(read_body(Part(content, content_type)))


@pytest.mark.parametrize("charset", ["", "; charset=utf-8", "; charset=cp1252", "; charset=nope"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
def test_a_byte_order_mark_overrides_the_charset(encoding, charset):
    assert read("\ufeff一é".encode(encoding), "text/plain" + charset) == "一é"
    assert read('\ufeff["一"]'.encode(encoding), "application/json" + charset) == ["一"]


@pytest.mark.parametrize(
    ("content", "charset", "text"),
    [
        ("hé一".encode("utf-16-le"), "", "hé一"),
        ("hé一".encode("utf-16-be"), "", "hé一"),
        ("hé".encode("utf-16-be"), "utf-8", "hé"),
        ("hé".encode("utf-16-be"), "utf-16", "hé"),
        ("一一".encode("utf-16-be"), "utf-16be", "一一"),
        ("hé".encode("utf-32-le"), "utf-32le", "hé"),
        (b"h\0i\0", "latin-1", "h\0i\0"),
        (b"a\0", "", "a\0"),
        (b"a\0bc", "", "a\0bc"),
        (b"\0abc", "", "\0abc"),
        (b"a\0\0\0", "", "a\0\0\0"),
    ],
)
def test_text_with_no_mark(content, charset, text):
    assert read(content, f"text/plain; charset={charset}") == text


@pytest.mark.parametrize(
    "parameters",
    [
        ";CHARSET=Latin-1",
        ' ; charset = "latin-1"',
        "; charset='latin-1'",
        '; charset="latin-1',
        '; name="a; charset=latin-1',
        "; charset=latin-1 (a comment)",
        "; charset=latin-1, text/plain",
        "; charset=; charset=latin-1",
        "; charset=latin-1; charset=utf-8",
        "; charset*=utf-8''utf-8; charset=latin-1",
        "; charset=latin-1; a*=1; a*0=2",
        pytest.param(f"; name={'a' * 5000}; charset=latin-1", id="long"),
    ],
)
def test_each_spelling_of_a_charset(parameters):
    assert read(b"\xe9", "text/plain" + parameters) == "é"


@pytest.mark.parametrize(
    ("content_type", "value"),
    [
        ("", [1]),
        ("; charset=utf-8", [1]),
        (" Application/JSON ", [1]),
        ("application/ld+json", [1]),
        ("text/csv", "[1]"),
        ("json", b"[1]"),
        ("application/json, text/plain", b"[1]"),
    ],
)
def test_the_media_type_decides_what_a_body_is(content_type, value):
    assert read(b"[1]", content_type) == value


def test_a_header_with_many_parameters_is_read_quickly():
    started = time.process_time()
    assert read(b"\xe9", "text/plain; charset=latin-1" + ";" * 1_000_000) == "é"
    assert time.process_time() - started < 1


def raw_deflate(content):
    return zlib.compress(content)[2:-4]


@pytest.mark.parametrize(
    ("content", "encoding"),
    [
        (gzip.compress(b"ab"), " X-Gzip"),
        (gzip.compress(b"ab"), "deflate"),
        (zlib.compress(b"ab"), "gzip"),
        (gzip.compress(b"a") + gzip.compress(b"") + gzip.compress(b"b"), "gzip"),
        (gzip.compress(b"a") + zlib.compress(b"b"), "gzip"),
        (zlib.compress(b"a") + zlib.compress(b"b"), "deflate"),
        (raw_deflate(b"a") + raw_deflate(b"b"), "deflate"),
        (b"ab", "identity"),
    ],
    ids=range(8),
)
def test_mislabelled_and_joined_streams_are_unpacked(content, encoding):
    assert inflate(content, encoding, Settings()) == b"ab"


@pytest.mark.parametrize(
    ("content", "encoding", "message"),
    [
        (gzip.compress(b"ab") + b"\n", "gzip", "damaged or cut short"),
        (gzip.compress(b"ab") + bytes(8), "gzip", "damaged or cut short"),
        (raw_deflate(b"ab"), "gzip", "not gzip"),
        (b"ab", "br", "cannot read Content-Encoding"),
    ],
    ids=["newline", "padding", "raw", "brotli"],
)
def test_other_streams_are_refused(content, encoding, message):
    with pytest.raises(InvalidInput, match=message):
        inflate(content, encoding, Settings())
