"""Server-sent events: when a request asks for them, and how a stream is written as them."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

from surehand.core.errors import RequestError
from surehand.core.protocol.messages import EventWriter, dump_json, error_document

EVENT_STREAM = "text/event-stream"
# The last header keeps nginx from holding the events back.
STREAM_HEADERS = {
    "content-type": f"{EVENT_STREAM}; charset=utf-8",
    "cache-control": "no-cache",
    "x-accel-buffering": "no",
}
DONE = b"data: [DONE]\n\n"
# JSON leaves these as they are, but httpx and requests take them for the ends of lines.
_LINE_BREAKS = {each.encode(): b"\\u%04x" % ord(each) for each in "\x85\u2028\u2029"}


def event(document: Any) -> bytes:
    line = dump_json(document)
    if not line.isascii():
        for character, escape in _LINE_BREAKS.items():
            line = line.replace(character, escape)
    return b"data: %b\n\n" % line


def prefers_events(accept: str) -> bool:
    """Whether an Accept header ranks events highest. Of equal ranks, the first listed wins."""
    if EVENT_STREAM not in accept.lower():
        return False
    ranked = [_rank(each) for each in accept.lower().split(",")]
    weight, kind = max(ranked, key=lambda each: (each[0], "*" not in each[1]))
    return weight > 0 and kind == EVENT_STREAM


def _rank(media_range: str) -> tuple[float, str]:
    kind, *options = (each.strip() for each in media_range.split(";"))
    weights = [each.partition("=")[2] for each in options if each.startswith("q=")]
    try:
        weight = float(weights[0]) if weights else 1.0
    except ValueError:
        weight = 0.0
    return (weight if kind and 0 <= weight <= 1 else 0.0), kind


class PieceEvents:
    """The `EventWriter` of /predictions and the v1 route."""

    def piece(self, index: int, piece: Any) -> bytes:
        return event({"index": index, "piece": piece})

    def item_ended(self, index: int, answer: Any) -> bytes:
        is_error = isinstance(answer, RequestError)
        return event({"index": index, **error_document(answer)}) if is_error else b""

    def end(self, error: RequestError | None) -> bytes:
        return (event(error_document(error)) if error else b"") + DONE


PIECE_EVENTS: EventWriter = PieceEvents()


class EventEncoder:
    """Encodes one response, and decides whether a failure is a status or an event."""

    def __init__(self, writer: EventWriter, fails_items: bool) -> None:
        """With `fails_items`, an item's failure is an event even if it is the first."""
        self.has_begun = False
        """Whether it has returned any bytes, so that the status can no longer change."""
        self.first_error: RequestError | None = None
        self._writer = writer
        self._fails_items = fails_items

    def encode(self, pieces: Iterable[tuple[int, Any]], answers: Mapping[int, Any]) -> bytes:
        """Raise an item's `RequestError` if it can still be the response."""
        errors = {at: each for at, each in answers.items() if isinstance(each, RequestError)}
        if errors and not (self.has_begun or self._fails_items):
            raise errors[min(errors)]
        self.first_error = self.first_error or next(iter(errors.values()), None)
        events = [self._writer.piece(index, piece) for index, piece in pieces]
        events += [self._writer.item_ended(index, answer) for index, answer in answers.items()]
        content = b"".join(events)
        self.has_begun = self.has_begun or bool(content)
        return content

    def end(self, error: RequestError | None) -> bytes:
        self.has_begun, self.first_error = True, self.first_error or error
        return self._writer.end(error)
