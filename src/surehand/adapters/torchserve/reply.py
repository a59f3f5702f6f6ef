"""One request in a worker, from its decoding to the last byte of its response."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from surehand.adapters.torchserve.sent_marker import SentMarker
from surehand.adapters.torchserve.wire import MAX_MESSAGE_BYTES, TorchServeRequest
from surehand.core.engine.engine import Engine
from surehand.core.engine.scheduler import Job
from surehand.core.errors import RequestError, TooLarge, WorkerDied
from surehand.core.protocol.events import PIECE_EVENTS, STREAM_HEADERS, EventEncoder
from surehand.core.protocol.messages import DecodedRequest, HttpResponse, as_request_error
from surehand.core.protocol.v2 import ModelMetadata
from surehand.core.telemetry import Measure

MAX_STREAM_BYTES = 64 << 20
"""TorchServe buffers whatever a caller has not read, and does not tell the worker to wait."""

_STREAM_HEAD = HttpResponse(b"", headers=STREAM_HEADERS)


class Reply:
    """Collects a response's bytes as its job advances. A batch decides when they are sent."""

    def __init__(self, request: TorchServeRequest) -> None:
        self.request = request
        self.job: Job | None = None
        self.head: HttpResponse | None = None
        """The status and headers, once they are certain."""
        self.has_ended = False
        """Whether no more bytes will be added."""
        self.error: RequestError | None = None
        self._engine: Engine | None = None
        self._decoded: DecodedRequest[HttpResponse] | None = None
        self._encoder: EventEncoder | None = None
        self._marker = SentMarker(request.stats.id) if request.asks_events else None
        self._unsent = b""
        self._items_ended = self._stream_bytes = 0
        self._is_counted = request.asks_description
        self.is_retry = bool(self._marker and self._marker.exists())
        """Whether another worker has sent some of this request's events."""
        if self.is_retry:
            self._encoder = EventEncoder(PIECE_EVENTS, fails_items=True)
            self._end_stream(WorkerDied("the worker was stopped in mid-stream"))

    @property
    def is_stream(self) -> bool:
        return self.head is _STREAM_HEAD

    @property
    def unsent_bytes(self) -> int:
        return len(self._unsent)

    def decode(self, engine: Engine, model: ModelMetadata, deadline: float) -> None:
        """Make the job, or else end with the error."""
        try:
            decoded = self.request.decode(model)
        except Exception as error:
            self.fail(as_request_error(error))
            return
        if decoded.events and self.request.asks_events:
            self._encoder = EventEncoder(decoded.events, decoded.fails_items)
        self.request.stats.items = len(decoded.items)
        self._engine, self._decoded = engine, decoded
        self.job = Job(
            decoded.items,
            decoded.parameters,
            deadline,
            decoded.item_label,
            self.request.stats,
            fails_items=decoded.fails_items or bool(self._encoder),
            streams=bool(self._encoder),
        )

    def collect(self) -> None:
        """Encode what the job has made since the last call."""
        job = self.job
        if self.has_ended or not (job and self._decoded):
            return
        try:
            if self._encoder:
                ended = job.answered[self._items_ended :]
                self._items_ended += len(ended)
                self._add_events(job.take_pieces(), {index: job.answers[index] for index in ended})
            if not job.done:
                return
            answers = job.result()
            if self._encoder:
                self._end_stream(None)
            else:
                self._end_with(self.request.checked(self._decoded.reply(answers)))
        except Exception as error:
            self.fail(as_request_error(error))

    def fail(self, error: RequestError) -> None:
        if self.has_ended:
            return
        if self._engine and self.job:
            self._engine.cancel(self.job, error)
        if self.is_stream:
            self._end_stream(error)
        else:
            self.error = error
            self._end_with(self.request.error_response(error))

    def describe(self, description: bytes) -> None:
        self._end_with(HttpResponse(description, headers={}))

    def take(self, limit: int | None = MAX_MESSAGE_BYTES) -> bytes:
        """Return the next bytes to send."""
        taken = self._unsent[:limit]
        self._unsent = self._unsent[len(taken) :]
        return taken

    def count(self, model: str, measure: Measure) -> None:
        """Record the request in the metrics and the log, unless that has been done."""
        if not self._is_counted:
            self._is_counted = True
            self.request.stats.end(model, self.error, measure)

    def close(self) -> None:
        """Call this once TorchServe will not send the request to a worker again."""
        if self._marker and self.is_stream:
            self._marker.remove()

    def _add_events(self, pieces: Sequence[tuple[int, Any]], answers: Mapping[int, Any]) -> None:
        assert self._encoder
        content = self._encoder.encode(pieces, answers)
        if not content:
            return
        self._stream_bytes += len(content)
        if self._stream_bytes > MAX_STREAM_BYTES:
            raise TooLarge(
                f"a stream on TorchServe may have {MAX_STREAM_BYTES >> 20} MB. "
                "Ask for less, or use the built-in server"
            )
        if pieces:
            self.request.stats.note_piece()
        self._add_to_stream(content)

    def _add_to_stream(self, content: bytes) -> None:
        if self._marker and not self.head:
            self._marker.create()
        self.head = _STREAM_HEAD
        self._unsent += content

    def _end_stream(self, error: RequestError | None) -> None:
        assert self._encoder
        self._add_to_stream(self._encoder.end(error))
        self.has_ended, self.error = True, self._encoder.first_error

    def _end_with(self, response: HttpResponse) -> None:
        self.head, self._unsent, self.has_ended = response, response.body, True
