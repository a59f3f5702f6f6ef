"""How to recognise a file that holds a secret. `pack` leaves it out and `check` reports it."""

from __future__ import annotations

import re
from collections.abc import Iterable
from fnmatch import translate


def any_of(globs: Iterable[str]) -> re.Pattern[str]:
    """One expression for many globs, since trying each in turn is slow on thousands of files."""
    return re.compile("|".join(map(translate, globs)))


_NAMES = (
    *(".env", ".env.*", "*.env", ".netrc", ".pypirc", "key_file.json", "kubeconfig"),
    *("id_rsa*", "id_dsa*", "id_ecdsa*", "id_ed25519*", "*.p12", "*.pfx", "*.jks", "*.key"),
    *("credentials", "credentials.*", "secret.*", "secrets", "secrets.*", "kaggle.json"),
    *("token", "token.txt", "hf_token", "hf_token.*"),
    *("client_secret*.json", "*service?account*.json"),
)
_SECRET_NAME = any_of(_NAMES)
# This matches a private key, or a password in one of pip's URLs.
SECRET_TEXT = re.compile(
    rb"-----BEGIN [A-Z ]*PRIVATE KEY-----(\\n|\s)+[A-Za-z0-9+/:]{4}"
    rb"|(index-url[ =]+|git\+)https?://[^\s/@$]+@"
)
SMALL_FILE_BYTES = 16_384
"""Only files up to this size are searched for `SECRET_TEXT`."""


def is_named_like_a_secret(name: str) -> bool:
    return bool(_SECRET_NAME.match(name.lower()))
