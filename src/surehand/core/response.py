"""An answer that is a file, with a content type and headers of its own."""

from __future__ import annotations

import io
import re
import sys
from collections.abc import Mapping
from email.message import Message
from typing import Any

from surehand.core.errors import ModelFailed, quote

MAX_HEADERS = 64
MAX_HEADER_BYTES = 8192

_TOKEN = r"[!#$%&'*+.^_`|~0-9A-Za-z-]+"
_HEADER_NAME = re.compile(_TOKEN)
_NOT_IN_A_VALUE = re.compile(r"[^\t -~\xa0-\xff]")
# Only ASCII, because TorchServe's worker takes its length in characters for its length in bytes.
_CONTENT_TYPE = re.compile(rf"{_TOKEN}/{_TOKEN}( *;[ -~]*)?")
_MAX_CONTENT_TYPE_LENGTH = 256
# Content-Encoding is here because a JSON answer has no place for it, and not every caller can
# undo it. TorchServe also takes orders from headers that start with "ts_".
_SERVERS_HEADERS = frozenset(
    {"content-length", "content-encoding", "transfer-encoding", "te", "trailer", "upgrade"}
    | {"connection", "keep-alive", "proxy-connection", "date", "server"}
    | {"x-request-id", "server-timing", "inference-header-content-length"}
)
_STATUSES_WITH_NO_BODY = (204, 205, 304)

_PNG = "image/png"
_PNG_MODES = ("1", "L", "LA", "P", "RGB", "RGBA", "I;16", "I;16B")
_MODES_WITH_ALPHA = {"La": "LA", "PA": "RGBA", "RGBa": "RGBA"}


class Response:
    """Return this from a hook to answer with a file. `content` is bytes, text or a PIL image.

    As the answer to a single item on `/predictions/N`, it is the HTTP response. Inside a JSON
    answer it is `{"b64": ..., "content_type": ...}`, without its headers and status.
    """

    __slots__ = ("content", "content_type", "headers", "status")

    def __init__(
        self,
        content: Any = b"",
        content_type: str | None = None,
        headers: Mapping[str, str | int] | None = None,
        status: int = 200,
    ) -> None:
        self.headers = _checked_headers({} if headers is None else headers)
        in_headers = self.headers.pop("content-type", None)
        if in_headers and content_type and in_headers != content_type:
            raise _invalid('the header "Content-Type" differs from content_type. Leave it out')
        self.content, self.content_type = _encode(content, content_type or in_headers)
        if not isinstance(status, int) or not 200 <= status < 400:
            raise _invalid(
                f"status must be a number from 200 to 399, not {quote(status)}. "
                "For an error, raise RequestError(message, status=...)"
            )
        if status in _STATUSES_WITH_NO_BODY and self.content:
            raise _invalid(f"the status {int(status)} allows no content. Leave one of them out")
        self.status = int(status)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Response) and all(
            getattr(self, name) == getattr(other, name) for name in Response.__slots__
        )

    def __repr__(self) -> str:
        return f"Response(<{len(self.content):,} bytes>, content_type={self.content_type!r})"


def is_image(value: Any) -> bool:
    pillow = sys.modules.get("PIL.Image")
    return pillow is not None and isinstance(value, pillow.Image)


def _invalid(problem: str) -> ModelFailed:
    return ModelFailed(f"Response: {problem}")


def _checked_headers(headers: Mapping[str, str | int]) -> dict[str, str]:
    if not isinstance(headers, Mapping):
        raise _invalid(f"headers must be a dict, not a {type(headers).__name__}")
    checked: dict[str, str] = {}
    size = 0
    for given_name, value in headers.items():
        header = f"the header {quote(given_name)}"
        if not isinstance(given_name, str) or not _HEADER_NAME.fullmatch(given_name):
            raise _invalid(f"{header} has an invalid name. Use ASCII letters, digits and hyphens")
        name = given_name.lower()
        if name in _SERVERS_HEADERS or name.startswith("ts_"):
            raise _invalid(f"{header} belongs to the server. Leave it out")
        if name in checked:
            raise _invalid(f"{header} is given twice. Join its values with a comma")
        if not isinstance(value, (str, int)):
            raise _invalid(f"{header} must be text, not a {type(value).__name__}")
        text = _plain_text(value) if isinstance(value, str) else str(value)
        size += len(name) + len(text)
        if size > MAX_HEADER_BYTES or len(checked) == MAX_HEADERS:
            raise _invalid(
                f"{header} passes the limit of {MAX_HEADERS} headers and {MAX_HEADER_BYTES:,} "
                "bytes. Put long values in the content"
            )
        if found := _NOT_IN_A_VALUE.search(text):
            raise _invalid(
                f"{header} holds the character U+{ord(found[0]):04X}, which a header cannot "
                "carry. Encode the value with urllib.parse.quote"
            )
        checked[name] = text.strip(" \t")
    return checked


def _plain_text(text: str) -> str:
    """Copy a subclass, such as an enum, which the front end could not unpickle."""
    return "".join([text, ""])


def _encode(content: Any, content_type: str | None) -> tuple[bytes, str]:
    if content_type is not None:
        if (
            not isinstance(content_type, str)
            or len(content_type) > _MAX_CONTENT_TYPE_LENGTH
            or not _CONTENT_TYPE.fullmatch(content_type)
        ):
            raise _invalid(f'content_type must be like "image/png", not {quote(content_type)}')
        content_type = _plain_text(content_type).strip()
    if isinstance(content, (bytes, bytearray, memoryview)):
        return bytes(content), content_type or "application/octet-stream"
    if isinstance(content, str):
        return _encode_text(content, content_type or "text/plain; charset=utf-8")
    if not is_image(content):
        raise _invalid(
            f"content must be bytes, text or a PIL image, not a {type(content).__name__}"
        )
    if (content_type or _PNG).lower() != _PNG:
        raise _invalid(
            f"a PIL image is sent as PNG. For {quote(content_type)}, save it and pass the bytes"
        )
    file = io.BytesIO()
    _in_png_mode(content).save(file, "PNG")
    return file.getvalue(), _PNG


def _encode_text(text: str, content_type: str) -> tuple[bytes, str]:
    message = Message()
    message["content-type"] = content_type
    charset = message.get_content_charset()
    # Clients would read such a text as Latin-1.
    if not charset and message.get_content_maintype() == "text" and not text.isascii():
        content_type += "; charset=utf-8"
    try:
        return text.encode(charset or "utf-8"), content_type
    except (UnicodeError, LookupError):
        raise _invalid(
            f"the text cannot be encoded as {quote(charset or 'utf-8')}. Pass bytes instead"
        ) from None


def _in_png_mode(image: Any) -> Any:
    if image.mode in _PNG_MODES:
        return image
    if image.mode in _MODES_WITH_ALPHA:
        return image.convert(_MODES_WITH_ALPHA[image.mode])
    if image.mode == "F" or image.mode.startswith("I"):
        return _to_16_bits(image)
    if image.mode == "CMYK" and image.info.get("icc_profile"):
        from PIL import ImageCms

        source, target = io.BytesIO(image.info["icc_profile"]), ImageCms.createProfile("sRGB")
        return ImageCms.profileToProfile(image, source, target, outputMode="RGB")
    return image.convert("RGB")


def _to_16_bits(image: Any) -> Any:
    """Keep every value or refuse, since Pillow would clip them without a word."""
    from PIL import Image

    if image.mode.startswith("I;16"):  # Pillow's `convert` between byte orders clips to 8 bits.
        is_big = image.mode == "I;16N" and sys.byteorder == "big"
        return Image.frombytes("I;16B" if is_big else "I;16", image.size, image.tobytes())
    low, high = image.getextrema()
    if image.mode == "F" or low < 0 or high > 65_535:
        raise _invalid(
            f'PNG cannot hold an image of mode "{image.mode}" with values from {low:g} to '
            f'{high:g}. Scale them to between 0 and 255, and call convert("L")'
        )
    return image.convert("I;16")
