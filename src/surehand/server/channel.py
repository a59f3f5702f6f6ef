"""The messages between the front and a worker: pickles on a private socket pair."""

from __future__ import annotations

import asyncio
import pickle
import struct
from typing import Any, NamedTuple

from surehand.engine.job import Job
from surehand.errors import RequestError

LENGTH = struct.Struct("<Q")


class Run(NamedTuple):
    ticket: int
    job: Job


class Cancel(NamedTuple):
    ticket: int


class Done(NamedTuple):
    ticket: int
    answers: list[Any]
    error: RequestError | None


def frame(message: object) -> bytes:
    content = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
    return LENGTH.pack(len(content)) + content


async def receive(reader: asyncio.StreamReader) -> Any:
    """The next message, or None once the other end has gone."""
    try:
        (length,) = LENGTH.unpack(await reader.readexactly(LENGTH.size))
        return pickle.loads(await reader.readexactly(length))
    except (asyncio.IncompleteReadError, ConnectionError):
        return None
