import enum
import io
import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageCms

from surehand import Handler, RequestError, Response
from surehand.core.schema.answers import to_jsonable
from surehand.testing import Client


def refusal(*arguments, **keywords):
    with pytest.raises(RequestError) as raised:
        Response(*arguments, **keywords)
    assert (raised.value.status, raised.value.code) == (500, "model_failed")
    return str(raised.value)


@pytest.mark.parametrize(
    ("content", "given_type", "sent", "content_type"),
    [
        (bytearray(b"\xff"), None, b"\xff", "application/octet-stream"),
        ("é", None, b"\xc3\xa9", "text/plain; charset=utf-8"),
        ("a,b", "text/csv", b"a,b", "text/csv"),
        ("é", "Text/CSV", b"\xc3\xa9", "Text/CSV; charset=utf-8"),
        ("é", "text/csv; Charset=ISO-8859-1", b"\xe9", "text/csv; Charset=ISO-8859-1"),
        ('"é"', "application/json", b'"\xc3\xa9"', "application/json"),
    ],
)
def test_content_is_encoded_as_its_type_says(content, given_type, sent, content_type):
    response = Response(content, given_type)
    assert (response.content, response.content_type) == (sent, content_type)


def test_headers_are_tidied_and_may_hold_the_content_type():
    response = Response(b"", headers={"Content-Type": "audio/wav", "X-Rows": 3, "X-A": " é\t"})
    assert (response.content_type, response.headers) == ("audio/wav", {"x-rows": "3", "x-a": "é"})


@pytest.mark.parametrize(
    ("keywords", "text"),
    [
        ({"headers": {"X-A": "1\r\nX-B: 2"}}, '"X-A" holds the character U+000D'),
        ({"headers": {"X-A": "1\n"}}, '"X-A" holds the character U+000A'),
        ({"headers": {"X-A": "\0"}}, "U+0000"),
        ({"headers": {"X-A": "日"}}, "U+65E5"),
        ({"headers": {"X-A": None}}, '"X-A" must be text'),
        ({"headers": {"X-A\n": "1"}}, '"X-A\\n" has an invalid name'),
        ({"headers": {"X-A: 1": "1"}}, "invalid name"),
        ({"headers": {"": "1"}}, "invalid name"),
        ({"headers": {"x-a": "1", "X-A": "2"}}, '"X-A" is given twice'),
        ({"headers": {"X-A": "a" * 8190}}, '"X-A" passes the limit'),
        ({"headers": {f"x-{n}": "" for n in range(65)}}, '"x-64" passes the limit'),
        ({"headers": [("x-a", "1")]}, "headers must be a dict"),
        ({"headers": {"Content-Type": "a/b"}, "content_type": "a/c"}, "differs from content_type"),
        ({"headers": {"Content-Type": "text/é"}}, "content_type must be like"),
        ({"content_type": "text/html\r\nX-B: 2"}, "content_type must be like"),
        ({"content_type": "png"}, "content_type must be like"),
        ({"content": "é", "content_type": "text/csv; charset=ascii"}, 'encoded as "ascii"'),
        ({"content": "a", "content_type": "text/csv; charset=nope"}, 'encoded as "nope"'),
        ({"content": "\ud800"}, 'encoded as "utf-8"'),
        ({"content": {"a": 1}}, "not a dict"),
        ({"content": Image.new("L", (1, 1)), "content_type": "image/jpeg"}, "is sent as PNG"),
        ({"status": 101}, "from 200 to 399"),
        ({"status": 404}, "raise RequestError"),
        ({"content": b"a", "status": 204}, "204 allows no content"),
    ],
)
def test_what_cannot_be_sent_is_named(keywords, text):
    assert text in refusal(**keywords)


@pytest.mark.parametrize(
    "name",
    [
        *("Content-Length", "TRANSFER-ENCODING", "connection", "Content-Encoding", "Upgrade"),
        *("X-Request-ID", "Server-Timing", "TS_Stream_Next", "Inference-Header-Content-Length"),
    ],
)
def test_the_servers_headers_are_refused(name):
    assert f'"{name}" belongs to the server' in refusal(headers={name: "1"})


@given(st.text("aZ-_: \r\n\0é", max_size=3), st.text("a \t\r\n\0\x7f\x85éĊ", max_size=4))
def test_a_header_is_refused_or_is_one_line(name, value):
    try:
        ((name, value),) = Response(headers={name: value}).headers.items()
    except RequestError:
        return
    line = f"{name}:{value}"
    assert line.replace("\t", " ").isprintable()
    assert line.encode("latin-1").partition(b":")[0] == name.strip().encode("ascii") != b""


def test_a_subclass_is_copied_so_that_the_front_end_can_unpickle_it():
    class Kind(str, enum.Enum):
        CSV = "text/csv"

    class Table(Response):
        def __init__(self, rows):
            super().__init__("\n".join(rows), Kind.CSV, {"x-kind": Kind.CSV})

    copy = pickle.loads(pickle.dumps(to_jsonable([Table("ab")])))
    assert copy == [Response(b"a\nb", "text/csv", {"x-kind": "text/csv"})]


def test_a_response_that_was_changed_is_checked_again():
    class Changed(Handler):
        def predict(self, values):
            responses = [Response(b"a") for _ in values]
            for response, value in zip(responses, values, strict=True):
                response.headers["X-A"] = value
            return responses

    client = Client(Changed)
    assert client.predict(["1"]) == [{"b64": "YQ==", "content_type": "application/octet-stream"}]
    with pytest.raises(RequestError, match='"X-A" holds the character'):
        client.predict(["1\n2"])


def as_sent(image):
    response = to_jsonable(image)
    assert response.content_type == "image/png"
    return Image.open(io.BytesIO(response.content), formats=["PNG"])


def with_palette(mode, colour):
    image = Image.new(mode, (2, 2), colour)
    image.putpalette([0, 0, 0, 200, 100, 50])
    return image


def deep(mode, dtype):
    return Image.frombytes(mode, (1, 1), np.array([40_000], dtype).tobytes())


COLOUR = Image.new("RGB", (2, 2), (200, 100, 50))
CLEAR = Image.new("RGBA", (2, 2), (200, 100, 50, 128))
GREY = Image.new("LA", (2, 2), (200, 128))
TO_LAB = ImageCms.createProfile("sRGB"), ImageCms.createProfile("LAB")
IMAGES = [
    *((COLOUR.convert(mode), (200, 100, 50)) for mode in ("RGB", "RGBX", "CMYK", "YCbCr", "HSV")),
    (ImageCms.profileToProfile(COLOUR, *TO_LAB, outputMode="LAB"), (200, 100, 50)),
    *((CLEAR.convert(mode), (200, 100, 50, 128)) for mode in ("RGBA", "RGBa")),
    *((GREY.convert(mode), (200, 128)) for mode in ("LA", "La")),
    (with_palette("P", 1), (200, 100, 50)),
    (with_palette("PA", (1, 128)), (200, 100, 50, 128)),
    (Image.new("1", (2, 2), 1), 255),
    (Image.new("L", (2, 2), 200), 200),
    *((deep(mode, "<u2"), 40_000) for mode in ("I;16", "I;16L")),
    (deep("I;16B", ">u2"), 40_000),
    (deep("I;16N", "=u2"), 40_000),
    (deep("I", "=i4"), 40_000),
]


@pytest.mark.parametrize(("image", "pixel"), IMAGES, ids=[image.mode for image, _ in IMAGES])
def test_an_image_keeps_its_pixels(image, pixel):
    sent = as_sent(image)
    shown = sent.convert("RGB") if sent.mode == "P" else sent
    assert shown.getpixel((0, 0)) == pytest.approx(pixel, abs=3)
    if profile := sent.info.get("icc_profile"):
        assert ImageCms.getOpenProfile(io.BytesIO(profile)).profile.xcolor_space == "RGB "


def test_every_mode_has_a_case():
    assert {image.mode for image, _ in IMAGES} | {"F"} == set(Image.MODES)


@pytest.mark.parametrize(("mode", "value"), [("F", 0.5), ("I", -1), ("I", 65_536)])
def test_an_image_that_png_would_clip_is_refused(mode, value):
    assert f'mode "{mode}" with values from {value}' in refusal(Image.new(mode, (1, 1), value))
