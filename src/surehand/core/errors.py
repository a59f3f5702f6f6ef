"""Private. Every error that surehand reports; a request's error knows its own status and code."""

from __future__ import annotations

import difflib
from collections.abc import Iterable

TOO_LATE = "the request ran out of time. Unless the model hung, send fewer items or raise timeout"
FORKED = (
    "The model was loaded before this process was forked, and the threads and GPU context that it "
    "needs did not survive the fork. Load it in the child only, or start the child with spawn. "
    "On Multi Model Server, set preload_model=false."
)


class RequestError(Exception):
    """One request failed. `status` and `code` are stable; the text is not."""

    status = 500
    code = "internal_error"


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


class TooLarge(RequestError):
    status = 413
    code = "too_large"


class QueueFull(RequestError):
    status = 429
    code = "queue_full"


class CallerLeft(RequestError):
    """Nobody is there to get this, so it shows only in logs and metrics."""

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


class SetupError(Exception):
    """A handler, setting, path or environment needs mending. The text says how."""


def shorten(text: str, limit: int = 60) -> str:
    return text if len(text) <= limit else text[:limit] + "..."


def counted(number: int, noun: str) -> str:
    return f"{number} {noun}" if number == 1 else f"{number} {noun}s"


def quote(value: object) -> str:
    """Someone's text, made short and safe to put in a one-line message."""
    return '"' + repr(shorten(str(value)))[1:-1] + '"'


def summarize(error: BaseException) -> str:
    """An exception's type and text, on one line."""
    try:
        text = " ".join(shorten(str(error), 500).split())
    except Exception:
        text = ""
    return f"{type(error).__name__}: {text}" if text else type(error).__name__


def nearest(name: str, known: Iterable[str], cutoff: float = 0.6) -> str | None:
    matches = difflib.get_close_matches(name[:100].lower(), list(known), 1, cutoff)
    return matches[0] if matches else None


def suggest(name: str, known: Iterable[str]) -> str:
    """The sentence that follows "unknown name": the nearest known one, or else all of them."""
    names = sorted(known)
    match = nearest(name, names)
    if match:
        return f'Did you mean "{match}"?'
    return f"The choices are: {', '.join(names)}." if names else "There are none."
