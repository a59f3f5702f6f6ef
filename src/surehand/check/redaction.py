"""Making the user's text safe to print: no secrets, and no terminal control characters."""

from __future__ import annotations

import re
from functools import lru_cache

from surehand.core.errors import quote

HIDDEN = "<hidden>"
SECRET_WORD = (
    r"(?:pass(?!age|es|ed|ing|thr)|pwd|secret|credential|(?:api|access|auth)[_.-]?key"
    r"|token(?![is]|_(?:auth|exp|id|type|class)))"
)
_AFTER_A_SECRET_NAME = re.compile(
    rf"""(?is)({SECRET_WORD}[\w.-]{{0,40}}["']?(?:[ \t]{{0,40}}[=:]|[ \t])[ \t]{{0,40}})\S.*"""
)
_IN_AN_ADDRESS = re.compile(r"""(?<=://)[^\s/@]{1,500}(?=@)|(?<=\?)[\w-]{1,50}=[^\s,"']*""")
_UTF8_CHARACTER = re.compile(r"[\xc2-\xf4][\x80-\xbf]{1,3}")
_KEY_MATERIAL = re.compile(r"[A-Za-z0-9+/]{40,}|\b(?:hf_|ghp_|sk-|AKIA)[\w-]{16,}")


def is_secret(name: str) -> bool:
    return bool(re.search(SECRET_WORD, name, re.IGNORECASE))


@lru_cache(maxsize=8)  # One long line can have a hundred findings.
def masked(text: str) -> str:
    """Hide secrets without moving the rest of the text, so that column numbers stay right."""
    text = _IN_AN_ADDRESS.sub(lambda match: "*" * len(match[0]), text)
    text = _KEY_MATERIAL.sub(_stars_unless_a_path, text)
    return _AFTER_A_SECRET_NAME.sub(rf"\1{HIDDEN}", text)


def _stars_unless_a_path(match: re.Match[str]) -> str:
    is_path = match[0].count("/") > 3 and sum(map(str.isupper, match[0])) < len(match[0]) / 5
    return match[0] if is_path else "*" * len(match[0])


def as_typed(text: str) -> str:
    """Undo Java's reading of UTF-8 as Latin-1."""
    return _UTF8_CHARACTER.sub(
        lambda match: match[0].encode("latin-1").decode(errors="replace"), text
    )


def shown(value: object) -> str:
    quoted = quote(masked(as_typed(str(value)[:2000])))
    return f"'{quoted[1:-1]}'" if '"' in quoted[1:-1] else quoted


def printable(text: str) -> str:
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)
