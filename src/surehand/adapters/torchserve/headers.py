"""Separates the headers that a caller sent from TorchServe's own, and from its token."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any

from surehand.adapters.mms import is_mms
from surehand.core.protocol.headers import join_headers

_ADDED_BY_TORCHSERVE = re.compile(r"url_path|explain|describe|ts_request_sequence_\w+")
_LIKE_A_TOKEN = re.compile(r"Bearer\s+\S{8}")


def callers_headers(properties: Mapping[str, Any], context: Any) -> dict[str, str]:
    return join_headers(
        (name, value)
        for name, value in properties.items()
        if isinstance(value, str)
        and not _ADDED_BY_TORCHSERVE.fullmatch(name)
        and not (name.lower() == "authorization" and _may_be_token(value, context))
    )


def _may_be_token(value: str, context: Any) -> bool:
    return bool(_LIKE_A_TOKEN.fullmatch(value)) and not is_mms(context) and _may_use_tokens()


@cache
def _may_use_tokens() -> bool:
    """TorchServe does not tell a worker. With tokens on, it writes a file in its working folder."""
    server = Path("/proc", str(os.getppid()))
    try:
        return (server / "comm").read_text() != "java\n" or (server / "cwd/key_file.json").exists()
    except OSError:
        return True
