"""Showing a URL, which may hold a password or a signature."""

from __future__ import annotations

import re


def redacted(text: str) -> str:
    """The text without the login and the query of any URL in it."""
    text = re.sub(r"://[^/?\s]*@", "://", text)
    # Some errors give only a URL's path and query.
    return re.sub(r"\?\S+", "", text)
