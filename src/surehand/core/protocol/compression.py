"""Undoing Content-Encoding, without ever holding more than a body may be."""

from __future__ import annotations

import zlib

from surehand.core.errors import InvalidInput, TooLarge, quote
from surehand.core.protocol.limits import check_body_size
from surehand.core.schema.text import GZIP_MARK
from surehand.core.settings import Settings

MAX_MEMBERS = 100_000
# zlib copies whatever input follows a member, so it is given little at a time.
_WINDOW = 1 << 14
_GZIP_OR_ZLIB = zlib.MAX_WBITS | 32


def inflate(content: bytes, content_encoding: str, settings: Settings) -> bytes:
    encoding = content_encoding.strip().lower()
    if encoding in ("", "identity"):
        return content
    if encoding not in ("gzip", "x-gzip", "deflate"):
        raise InvalidInput(f"cannot read Content-Encoding {quote(encoding)}. Use gzip, or none")
    has_header = content.startswith(GZIP_MARK) or _starts_like_zlib(content)
    if not has_header and encoding != "deflate":
        raise InvalidInput("the body is not gzip. Compress it, or leave Content-Encoding out")
    try:
        # .NET's "deflate" has no header.
        return _inflate(content, _GZIP_OR_ZLIB if has_header else -zlib.MAX_WBITS, settings)
    except (zlib.error, EOFError):
        raise InvalidInput(
            f"the body's {encoding} stream is damaged or cut short. "
            "With curl, use --data-binary: -d cuts bytes out"
        ) from None


def _starts_like_zlib(content: bytes) -> bool:
    return len(content) > 1 and content[0] & 15 == 8 and (content[0] << 8 | content[1]) % 31 == 0


def _inflate(content: bytes, wbits: int, settings: Settings) -> bytes:
    """Files joined with `cat`, and bgzip's, have several members."""
    pieces, size, at = [], 0, 0
    for _ in range(MAX_MEMBERS):
        inflater = zlib.decompressobj(wbits)
        while not inflater.eof:
            window = content[at : at + _WINDOW]
            if not window:
                raise EOFError
            pieces.append(inflater.decompress(window, settings.max_body_bytes + 1 - size))
            size += len(pieces[-1])
            check_body_size(size, settings)
            at += len(window) - len(inflater.unused_data)
        if at == len(content):
            return b"".join(pieces)
    raise TooLarge(f"the body has more than {MAX_MEMBERS:,} gzip members. Compress it as one")
