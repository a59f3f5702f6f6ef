"""A classic handler's `context.cl_socket`, to which `send_intermediate_predict_response` writes.

Every handler gets one, since any library that it imports may send pieces.
"""

from __future__ import annotations

import io
import os
import struct
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from surehand.classic.answers import HAS_MORE, piece_of, refusal
from surehand.classic.requests import Piece
from surehand.core.engine.piece_sender import PieceSender
from surehand.core.engine.stream_runner import MAX_JOINED_BYTES
from surehand.core.errors import WorkerDied
from surehand.core.logs import logger

_INT = struct.Struct("!i")
_END_OF_LIST = -1


class Message(NamedTuple):
    code: int
    """Anything but 200 fails the requests, with `text` as the reason."""
    text: str
    pieces: list[tuple[str, Piece]]
    """Each with its request's id."""


def read_message(content: bytes) -> Message:
    """Read a reply in the format of TorchServe's workers, or raise `ValueError`."""
    source = io.BytesIO(content)

    def exactly(count: int) -> bytes:
        if count < 0 or len(found := source.read(count)) != count:
            raise ValueError("cl_socket takes one whole reply of a TorchServe worker at a time")
        return found

    def number() -> int:
        return int(_INT.unpack(exactly(_INT.size))[0])

    def text() -> str:
        return exactly(number()).decode()

    message = Message(number(), text(), [])
    while (length := number()) != _END_OF_LIST:
        request_id = exactly(length).decode()
        text()  # The content type is among the headers too.
        status, _phrase = number(), text()
        headers = {text(): text() for _ in range(number())}
        message.pieces.append((request_id, (exactly(number()), status, headers)))
    return message


class PieceSocket:
    """Passes each piece on at once or, if its caller cannot take a stream, keeps it to join.

    A handler is never interrupted, even once its callers have left. It could be left with their
    pieces in a queue of its own, and give those to the next caller.
    """

    sender: PieceSender

    def __init__(self) -> None:
        self._pid = os.getpid()
        self._lock = threading.RLock()  # A handler may send from threads of its own.
        self._rows: dict[str, int] = {}
        self._joined: dict[str, tuple[bytearray, int, dict[str, str]]] = {}
        self._failures: dict[str, Piece] = {}
        self._begun: set[str] = set()

    def __reduce__(self) -> tuple[Any, ...]:
        """A handler that uses a process pool is pickled, with its context."""
        return type(None), ()

    @contextmanager
    def open(self, request_ids: list[str]) -> Iterator[None]:
        """Take pieces for these requests, which are those of one call of the handler."""
        self._rows = {request_id: row for row, request_id in enumerate(request_ids)}
        try:
            yield
        finally:
            with self._lock:
                self._rows = {}

    def sendall(self, content: bytes) -> None:
        if os.getpid() != self._pid:
            raise OSError("a forked process cannot send pieces. Send them from the handler's own")
        message = read_message(content)
        with self._lock:
            if not all(request_id in self._rows for request_id, _ in message.pieces):
                logger.warning("Dropped a piece whose request is not in the handler.")
            if any(request_id not in self._failures for request_id in self._rows):
                self.sender.send(self._streamed(message))

    def add(self, request_id: str, row: int, piece: Piece) -> Piece | None:
        """Return the piece if it is to be streamed, and otherwise keep it."""
        self._begun.add(request_id)
        if self.sender.is_streamed(row):
            return piece
        body, status, headers = piece
        headers.pop(HAS_MORE, None)
        self._joined.setdefault(request_id, (bytearray(), status, headers))[0].extend(body)
        sizes = {each: len(joined[0]) for each, joined in self._joined.items()}
        if sum(sizes.values()) > MAX_JOINED_BYTES:
            largest = max(sizes, key=sizes.__getitem__)
            self._fail(largest, 507, "The answer is too large to join. Ask for it as a stream.")
        return None

    def refusal(self, request_id: str, code: Any, text: object) -> Piece:
        """After a piece, a status under 400 would pass for the end of the stream."""
        piece = refusal(code, text)
        if piece[1] < 400 and request_id in self._begun:
            piece = refusal(500, text)
        return self._failures.setdefault(request_id, piece)

    def has_failed(self, request_id: str) -> bool:
        return request_id in self._failures

    def answer(self, request_id: str, last: Piece) -> Piece:
        """Return a request's answer: its failure, its pieces joined, or else the last piece."""
        if request_id in self._failures:
            return self._failures[request_id]
        if request_id in self._begun and last[1] >= 400:  # gRPC would take it for the end.
            return refusal(last[1], "The handler set an error status after its first piece.")
        if request_id not in self._joined:
            return last
        body, status, headers = self._joined[request_id]
        return bytes(body + last[0]), status, headers

    def forget(self, request_id: str) -> None:
        self._joined.pop(request_id, None)
        self._failures.pop(request_id, None)
        self._begun.discard(request_id)

    def forget_all(self) -> None:
        self._joined, self._failures, self._begun = {}, {}, set()

    def _streamed(self, message: Message) -> Iterator[tuple[int, Piece]]:
        for request_id, sent in message.pieces:
            if (row := self._rows.get(request_id)) is None or request_id in self._failures:
                continue
            if message.code != 200:
                self._fail(request_id, message.code, message.text)
                continue
            try:
                piece = self.add(request_id, row, piece_of(*sent))
            except WorkerDied as error:
                logger.error("A piece was refused: %s.", error)
                self._fail(request_id, 500, "Worker died.")
                continue
            if piece:
                yield row, piece

    def _fail(self, request_id: str, code: int, text: str) -> None:
        self._joined.pop(request_id, None)
        self._failures.setdefault(request_id, refusal(code if 400 <= code <= 599 else 500, text))
