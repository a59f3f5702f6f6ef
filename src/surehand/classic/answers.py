"""Turning what a classic handler answers into a body, a status and headers."""

from __future__ import annotations

import io
import json
import re
import sys
from typing import Any

from ts.utils.util import PredictionException

from surehand.classic.replies import failure
from surehand.classic.requests import WITHOUT_BODY, Piece
from surehand.core.errors import WorkerDied, summarize

HAS_MORE = "ts_stream_next"
"""The response header that is "true" on every piece of a stream but the last."""
_HEADER = re.compile(r"[\w!#$%&'*+.^`|~-]+: [\t -~\xa0-\xff]*", re.ASCII)
_SERVERS_OWN_HEADERS = ("content-length", "transfer-encoding", "connection")
_ENCODER = json.JSONEncoder(indent=2)


def piece_of(answer: Any, code: Any, headers: dict[Any, Any]) -> Piece:
    try:
        status, body = _status(200 if code is None else code), _encode(answer)
        return b"" if status in WITHOUT_BODY else body, status, _headers(headers)
    except (ValueError, RecursionError) as error:
        # TorchServe's worker dies on such an answer, and its clients may rely on that 500.
        raise WorkerDied(f"the handler's answer cannot be sent: {summarize(error)}") from error


def refusal(code: Any, message: object) -> Piece:
    status = _status(code)
    response = failure(507 if status == 413 else status, str(message))
    return response.body, response.status, dict(response.headers)


def _status(code: Any) -> int:
    if isinstance(code, int) and 200 <= code <= 599:
        return int(code)
    raise WorkerDied(f"the handler chose the status {code!r}. Use one from 200 to 599")


def _headers(given: dict[Any, Any]) -> dict[str, str]:
    if not given:
        return {}
    for name, value in given.items():
        if not isinstance(value, str) or not _HEADER.fullmatch(f"{name}: {value}"):
            raise ValueError(f"the header {name!r} is not one line of Latin-1 text")
    lowered = {name.lower(): value.strip() for name, value in given.items()}
    return {name: value for name, value in lowered.items() if name not in _SERVERS_OWN_HEADERS}


def _encode(answer: Any) -> bytes:
    if isinstance(answer, (bytes, bytearray)):
        return bytes(answer)
    if isinstance(answer, str):
        return answer.encode()
    torch = sys.modules.get("torch")
    if torch and isinstance(answer, torch.Tensor):
        saved = io.BytesIO()
        torch.save(answer, saved)
        return saved.getvalue()
    try:
        return _ENCODER.encode(answer).encode()
    except TypeError as error:
        raise PredictionException("Unsupported model output data type.", 503) from error
