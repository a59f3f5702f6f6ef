"""One request's id and times, for its answer's headers, the log and the metrics."""

from __future__ import annotations

import logging
import os
import re
import time
from dataclasses import dataclass, field

from surehand.core.errors import QueueFull, RequestError
from surehand.core.logs import logger
from surehand.core.telemetry.metrics import Measure, Metric

ID_HEADER = "x-request-id"
_PLAIN_ID = re.compile(r"[!-~]{1,128}")
_SLOW_SECONDS = 10
_TIMES = ("queue_ms", "model_ms", "total_ms")


def request_id(offered: str | None) -> str:
    """The caller's own id if it can stand in a header and a log line, or else a new one."""
    return offered if offered and _PLAIN_ID.fullmatch(offered) else os.urandom(16).hex()


@dataclass
class RequestStats:
    id: str = ""
    arrival: float = field(default_factory=time.monotonic)
    items: int = 0
    started: float | None = None
    """When its first chunk began."""
    model_seconds: float = 0.0
    """Spent in the calls of `predict` that held any of its items."""

    def headers(self) -> dict[str, str]:
        queue, model, total = self._milliseconds()
        times = f"queue;dur={queue:.1f}, model;dur={model:.1f}, total;dur={total:.1f}"
        return {ID_HEADER: self.id, "server-timing": times}

    def end(self, model: str, error: RequestError | None, measure: Measure, **more: str) -> None:
        code, seconds = error.code if error else "ok", time.monotonic() - self.arrival
        measure(Metric.REQUESTS_TOTAL, 1, code)
        if self.started is not None:  # Quick refusals would make an overloaded server look fast.
            measure(Metric.REQUEST_SECONDS, seconds)
            measure(Metric.QUEUE_SECONDS, self.started - self.arrival)
        level = _level(error, seconds)
        if not logger.isEnabledFor(level):
            return
        times = {name: round(ms, 1) for name, ms in zip(_TIMES, self._milliseconds())}
        fields = {"request_id": self.id, "model": model, "code": code, "items": self.items, **times}
        # Never the error's text, which may quote the input.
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
        return logging.DEBUG  # A line for each would add to the overload.
    return logging.WARNING if error.status >= 500 else logging.INFO
