"""The metrics, and the id and timings of each request."""

from __future__ import annotations

import enum
import logging
import os
import re
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from surehand.core.errors import QueueFull, RequestError
from surehand.core.logs import logger
from surehand.core.tracing import RequestTrace, begin_trace

_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 120, 600)
_ITEMS = tuple(2**power for power in range(11))
_SHARES = (0, 0.05, 0.1, 0.2, 0.3, 0.5, 0.7, 0.9)

ID_HEADER = "x-request-id"
_PLAIN_ID = re.compile(r"[!-~]{1,128}")
_SLOW_SECONDS = 10
_TIMES = ("queue_ms", "model_ms", "total_ms")


class Metric(enum.Enum):
    """A metric with buckets is a histogram. Any other is a counter, which may have a label."""

    REQUESTS_TOTAL = "Requests that ended, by error code or ok", "code"
    LOADS_TOTAL = "Loads of the model in a worker", "outcome"
    RESTARTS_TOTAL = "Workers that were replaced", "cause"
    MEMORY_BACKOFFS_TOTAL = "Times that running out of memory lowered the chunk budget"
    AUDITED_ITEMS_TOTAL = (
        "Items that ran again in float32, by whether they agreed",
        "outcome",
    )
    AUDIT_FALLBACKS_TOTAL = "Workers that the audit has moved to float32"
    REQUEST_SECONDS = "From a request's arrival to its answer", "", _SECONDS
    QUEUE_SECONDS = "From a request's arrival to its first chunk", "", _SECONDS
    FIRST_PIECE_SECONDS = "From a streamed request's arrival to its first piece", "", _SECONDS
    MODEL_SECONDS = "One call of predict, or one step of streams", "", _SECONDS
    CHUNK_ITEMS = "The items in one call of predict, or in one step of streams", "", _ITEMS
    PADDING_SHARE = "The share of a chunk's cost that is padding", "", _SHARES

    __hash__ = object.__hash__  # Enum's own is slow, and each request makes a dozen lookups.

    def __init__(self, meaning: str, label: str = "", buckets: tuple[float, ...] = ()) -> None:
        self.meaning = meaning
        self.label = label
        self.buckets = buckets

    @property
    def full_name(self) -> str:
        return f"surehand_{self.name.lower()}"


class Measure(Protocol):
    """The function with which a server records one value of a metric."""

    def __call__(self, metric: Metric, value: float = 1, label: str = "", /) -> None: ...


def request_id(offered: str | None) -> str:
    """Return the caller's id if it is safe in a header and a log line, or else a random one."""
    return offered if offered and _PLAIN_ID.fullmatch(offered) else os.urandom(16).hex()


class Span(NamedTuple):
    """A stretch of a traced request's work. Its times are by `time.monotonic`."""

    name: str
    """The hook that ran: "preprocess", "predict" or "postprocess"."""
    start: float
    end: float
    items: int
    """How many items it worked on. For `predict` this is the whole chunk, whoever sent them."""
    error_code: str = ""


@dataclass
class RequestStats:
    """One request's id and timings, for its response headers, the log and the metrics."""

    id: str = ""
    arrival: float = field(default_factory=time.monotonic)
    items: int = 0
    started: float | None = None
    """The time at which the request's first chunk began."""
    first_piece: float | None = None
    """The time at which the host had the first piece of a streamed response."""
    model_seconds: float = 0.0
    """The time spent in the calls of `predict` that held any of the request's items."""

    request_headers: Mapping[str, str] = field(default_factory=dict)
    """With names in lower case, and without the server's API key."""
    spans: list[Span] | None = None
    """The engine adds to this list, which only a traced request has."""
    trace: RequestTrace | None = None
    """It stays in the process that began the request."""

    @classmethod
    def begin(cls, id: str, request_headers: Mapping[str, str]) -> RequestStats:
        """Every host calls this when a request arrives, and `end` when it has ended."""
        trace = begin_trace(request_headers)
        return cls(id, request_headers=request_headers, spans=[] if trace else None, trace=trace)

    def begin_call(self) -> RequestStats:
        """Begin the request that `surehand.call` makes on behalf of this one."""
        trace = self.trace.begin_call() if self.trace else None
        return RequestStats(
            self.id, request_headers=self.request_headers, spans=[] if trace else None, trace=trace
        )

    def note_piece(self) -> None:
        self.first_piece = self.first_piece or time.monotonic()

    def headers(self) -> dict[str, str]:
        queue, model, total = self._milliseconds()
        times = f"queue;dur={queue:.1f}, model;dur={model:.1f}, total;dur={total:.1f}"
        return {ID_HEADER: self.id, "server-timing": times}

    def end(self, model: str, error: RequestError | None, measure: Measure, **more: str) -> None:
        code, seconds = error.code if error else "ok", time.monotonic() - self.arrival
        measure(Metric.REQUESTS_TOTAL, 1, code)
        # Refused requests are not timed, because they would make an overloaded server look fast.
        if self.started is not None:
            measure(Metric.REQUEST_SECONDS, seconds)
            measure(Metric.QUEUE_SECONDS, self.started - self.arrival)
        if self.first_piece is not None:
            measure(Metric.FIRST_PIECE_SECONDS, self.first_piece - self.arrival)
        if self.trace:
            self.trace.end(self, model, error)
            more["trace_id"] = self.trace.id
        level = _level(error, seconds)
        if not logger.isEnabledFor(level):
            return
        times = {name: round(ms, 1) for name, ms in zip(_TIMES, self._milliseconds())}
        fields = {"request_id": self.id, "model": model, "code": code, "items": self.items, **times}
        # The error's message is left out of the log, because it may quote the input.
        outcome = "failed" if error else "was answered"
        logger.log(level, "A request %s.", outcome, extra={"fields": {**fields, **more}})

    def _milliseconds(self) -> tuple[float, float, float]:
        now = time.monotonic()
        queued = (now if self.started is None else self.started) - self.arrival
        return 1000 * queued, 1000 * self.model_seconds, 1000 * (now - self.arrival)


def _level(error: RequestError | None, seconds: float) -> int:
    if not error:
        return logging.INFO if seconds >= _SLOW_SECONDS else logging.DEBUG
    if isinstance(error, QueueFull):
        return logging.DEBUG  # Logging every refusal would add to the overload.
    return logging.WARNING if error.status >= 500 else logging.INFO
