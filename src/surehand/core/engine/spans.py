"""Records when a traced request was inside each hook."""

from __future__ import annotations

import time

from surehand.core.errors import RequestError
from surehand.core.telemetry import RequestStats, Span

MAX_SPANS = 256
"""A request's later spans are dropped, so that a huge request does not flood the collector."""
_MAX_GAP_SECONDS = 0.001


def add_span(
    stats: RequestStats, hook: str, start: float, items: int, error: RequestError | None = None
) -> None:
    """Calls of an item's hook that overlap, or follow each other at once, make one span."""
    if (spans := stats.spans) is None:
        return
    span = Span(hook, start, time.monotonic(), items, error.code if error else "")
    position = len(spans) - 1  # The event loop and the engine's thread both add spans.
    last = spans[position] if spans and hook != "predict" else None
    is_alike = last and (last.name, last.error_code) == (span.name, span.error_code)
    if last and is_alike and start - last.end < _MAX_GAP_SECONDS:
        spans[position] = span._replace(start=min(start, last.start), items=last.items + items)
    elif len(spans) < MAX_SPANS:
        spans.append(span)
