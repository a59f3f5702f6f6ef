"""The errors that surehand reports, and helpers for their messages."""

from __future__ import annotations

import copy
import difflib
import re
from collections.abc import Iterable

TOO_LATE = "the request ran out of time. Unless the model hung, send fewer items or raise timeout"
FORKED = (
    "The model was loaded before this process was forked, and the threads and GPU context that it "
    "needs did not survive the fork. Load it in the child only, or start the child with spawn. "
    "On Multi Model Server, set preload_model=false."
)


class RequestError(Exception):
    """One request failed. `status` and `code` are stable; the text is not.

    Raise this in a hook to answer with a status from 400 to 599. The caller sees the message. A
    subclass may set `status` and `code` as class attributes instead.
    """

    status = 500
    code = "internal_error"
    public_text: str | None = None
    """What a remote caller is told if the text quotes an exception, which may hold a secret."""

    def __init__(self, *args: object, status: int | None = None, code: str | None = None) -> None:
        super().__init__(*args)
        if status is not None:
            self.status = status
        if code is not None:
            self.code = code

    def with_text(self, text: str, public_text: str | None = None) -> RequestError:
        """Return a copy with another message, and with no traceback to hold a chunk's tensors."""
        error = copy.copy(self)
        error.args, error.public_text = (text,), public_text
        return error


class InvalidInput(RequestError, ValueError):
    """Raise this in any hook to answer the request with a 400 and this message."""

    status = 400
    code = "invalid_input"


class Unauthorized(RequestError):
    status = 401
    code = "unauthorized"


class NotFound(RequestError):
    status = 404
    code = "not_found"


class SlowReader(RequestError):
    status = 408
    code = "slow_reader"


class TooLarge(RequestError):
    status = 413
    code = "too_large"


class QueueFull(RequestError):
    status = 429
    code = "queue_full"


class CallerLeft(RequestError):
    """The caller disconnected, so this error appears only in logs and metrics."""

    status = 499
    code = "caller_left"


class ModelFailed(RequestError):
    code = "model_failed"


class OutOfMemory(RequestError):
    code = "out_of_memory"


class WorkerDied(RequestError):
    code = "worker_died"


class NotReady(RequestError):
    status = 503
    code = "not_ready"


class DeadlineExceeded(RequestError):
    status = 504
    code = "deadline_exceeded"


class CallFailed(RequestError):
    """`surehand.call` could not ask the other model."""

    code = "call_failed"


class UnknownModel(CallFailed):
    code = "unknown_model"


class CallCycle(CallFailed):
    code = "call_cycle"


_USUAL_ERRORS = (
    InvalidInput,
    Unauthorized,
    NotFound,
    TooLarge,
    QueueFull,
    NotReady,
    DeadlineExceeded,
)
_USUAL_CODES = {
    403: "forbidden",
    500: RequestError.code,
    **{e.status: e.code for e in _USUAL_ERRORS},
}


def plain_error(error: RequestError) -> RequestError:
    """Copy a handler's error into one of these classes, as the front end cannot unpickle its own.

    Raise `ValueError` if its status or code cannot be sent.
    """
    status, code, text = error.status, error.code, shorten(str(error), 2000)
    is_status = isinstance(status, int) and 400 <= status <= 599
    is_code = isinstance(code, str) and re.fullmatch(r"[A-Za-z0-9_.-]{1,64}", code)
    if isinstance(error, InvalidInput):  # Its subclasses may use those two names for other things.
        return InvalidInput(
            text,
            status=int(status) if is_status else None,
            code=str.__str__(code) if is_code else None,
        )
    if not is_status:
        raise ValueError(f"the status {quote(status)}. Use a number from 400 to 599")
    if not is_code:
        raise ValueError(f"the code {quote(code)}. Use up to 64 letters, digits, _, . and -")
    if code == RequestError.code:
        code = _USUAL_CODES.get(status, f"http_{status:d}")
    return RequestError(text, status=int(status), code=str.__str__(code))


class SetupError(Exception):
    """A handler, a setting, a path or the environment is wrong. The message says how to fix it."""

    public_text: str | None = None
    """What a remote caller is told, as on `RequestError`."""


def not_loaded(error: SetupError, error_details: bool) -> NotReady:
    """Return the error for a request to a model whose load failed."""
    if error.public_text and not error_details:
        return NotReady(f"the model did not load. {error.public_text}. The server's log has more")
    return NotReady(f"the model did not load. {error}")


def shorten(text: str, limit: int = 60) -> str:
    return text if len(text) <= limit else text[:limit] + "..."


def counted(number: int, noun: str) -> str:
    return f"{number} {noun}" if number == 1 else f"{number} {noun}s"


def quote(value: object) -> str:
    """Quote a user's value, shortened and escaped so that it fits in a one-line message."""
    return '"' + repr(shorten(str(value)))[1:-1] + '"'


def summarize(error: BaseException) -> str:
    """Return an exception's type and message on one line."""
    try:
        text = " ".join(shorten(str(error), 500).split())
    except Exception:
        text = ""
    return f"{type(error).__name__}: {text}" if text else type(error).__name__


def nearest(name: str, known: Iterable[str], cutoff: float = 0.6) -> str | None:
    matches = difflib.get_close_matches(name[:100].lower(), list(known), 1, cutoff)
    return matches[0] if matches else None


def suggest(name: str, known: Iterable[str]) -> str:
    """Return a sentence that suggests the nearest known name, or else lists them all."""
    names = sorted(known)
    match = nearest(name, names)
    if match:
        return f'Did you mean "{match}"?'
    return f"The choices are: {', '.join(names)}." if names else "There are none."
