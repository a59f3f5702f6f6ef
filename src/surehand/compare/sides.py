"""One side of a comparison, and sending it the samples one at a time."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import httpx

from surehand.compare.requests import Route
from surehand.core.errors import SetupError, summarize
from surehand.core.logs import logger
from surehand.core.protocol.messages import Part
from surehand.repository.urls import redacted

MAX_ANSWER_BYTES = 100_000_000
MAX_KEPT_BYTES = 1_000_000_000
NAN_HEADER = "surehand-nan"
"""Marks a response of a SOURCE in which `null` stands for NaN."""

_BUSY_TRIES = 10
_BUSY_SECONDS = 1.0
_MAX_UNANSWERED = 3
_PROGRESS_SECONDS = 10
_SHORT_KEY = 8
_WRONG_ADDRESS = (401, 403, 404, 405, 407, *range(300, 400))


class Reply(NamedTuple):
    status: int | None
    """None if no response came. The body then says why."""
    body: Part
    seconds: float = 0.0
    is_busy: bool = False
    """Whether the server asked to be tried again later."""
    has_nan: bool = False

    @property
    def is_ok(self) -> bool:
        return self.status is not None and 200 <= self.status < 300

    @property
    def is_unanswered(self) -> bool:
        """Whether it says nothing about the model. A gateway gives 502 or 504 for a dead server."""
        return self.is_busy or self.status in (None, 502, 504)

    def describe(self) -> str:
        text = " ".join(self.body.content[:2000].decode(errors="replace").split())
        return f"{self.status} {text}".strip() if self.status else text


@dataclass(frozen=True)
class Side:
    name: str
    """OLD or NEW."""
    title: str
    """What the user gave, without any password."""
    client: httpx.AsyncClient
    url: httpx.URL = field(repr=False)
    route: Route
    timeout: float
    key: str = field(default="", repr=False)

    def at(self, path: str) -> Side:
        """The same server, at a path under this side's URL."""
        return replace(self, url=self.url.copy_with(path=self.url.path.rstrip("/") + path))

    async def send(self, body: Part | None = None) -> Reply:
        """POST a body, or GET without one. Redirects are not followed, so the key stays here."""
        try:
            return await asyncio.wait_for(self._send(body), self.timeout)
        except asyncio.TimeoutError:
            cause = f"no answer in {self.timeout:g} s"
        except httpx.HTTPError as error:
            cause = redacted(summarize(error))
        return Reply(None, Part(self._without_key(cause.encode(errors="replace"))))

    async def _send(self, body: Part | None) -> Reply:
        headers = {"authorization": f"Bearer {self.key}"} if self.key else {}
        if body and body.content_type:
            headers["content-type"] = body.content_type
        method, sent = ("POST", body.content) if body else ("GET", None)
        started, content = time.perf_counter(), bytearray()
        async with self.client.stream(method, self.url, content=sent, headers=headers) as response:
            async for piece in response.aiter_bytes():
                content += piece
                if len(content) > MAX_ANSWER_BYTES:
                    return Reply(None, Part(b"the answer is over %d bytes" % MAX_ANSWER_BYTES))
            seconds, status = time.perf_counter() - started, response.status_code
        # A key as short as a word may be in an answer by chance.
        may_be_chance = response.is_success and len(self.key) < _SHORT_KEY
        received = bytes(content) if may_be_chance else self._without_key(bytes(content))
        return Reply(
            status,
            Part(received, response.headers.get("content-type", "")),
            seconds,
            is_busy=status == 429 or (status == 503 and "retry-after" in response.headers),
            has_nan=NAN_HEADER in response.headers,
        )

    def _without_key(self, content: bytes) -> bytes:
        """An error, or a handler that echoes its headers, may repeat the key."""
        return content.replace(self.key.encode(), b"[key]") if self.key else content

    def failure(self, problem: str, reply: Reply) -> SetupError:
        shown = printable(reply.describe(), 300).rstrip(".")
        return SetupError(f"{self.name} ({self.title}) {problem}: {shown}.{self._advice(reply)}")

    def _advice(self, reply: Reply) -> str:
        if reply.status in (401, 403):
            return f" Put its key in {key_variable(self.name)}."
        if reply.status in (404, 405):
            return " Check the URL, or name the model with --model."
        if reply.status in range(300, 400):
            return " Redirects are not followed, so give the final URL."
        return ""


def key_variable(name: str) -> str:
    return f"SUREHAND_{name}_API_KEY"


def printable(text: str, limit: int) -> str:
    """Shorten a text, and escape whatever a terminal would act on."""
    shown = "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text[:limit])
    return shown[:limit] + "..." if max(len(text), len(shown)) > limit else shown


async def ask(side: Side, bodies: Sequence[Part]) -> list[Reply]:
    """Return a reply for each body, or raise if the side is not there to be compared."""
    replies: list[Reply] = []
    size, next_progress = 0, time.monotonic() + _PROGRESS_SECONDS
    for body in bodies:
        replies.append(reply := await _send_until_not_busy(side, body))
        last = replies[-min(_MAX_UNANSWERED, len(bodies)) :]
        if sum(each.is_unanswered for each in last) == min(_MAX_UNANSWERED, len(bodies)):
            raise side.failure("does not answer", reply)
        if (size := size + len(reply.body.content)) > MAX_KEPT_BYTES:
            raise SetupError(
                f"{side.name}'s answers are over {MAX_KEPT_BYTES:,} bytes. Give fewer samples."
            )
        if time.monotonic() > next_progress:
            logger.info("%s has had %d of %d samples.", side.name, len(replies), len(bodies))
            next_progress += _PROGRESS_SECONDS
    # A handler may give such a status to one sample, but not to all.
    if all(each.is_unanswered or each.status in _WRONG_ADDRESS for each in replies):
        raise side.failure("refused every request", replies[0])
    return replies


async def _send_until_not_busy(side: Side, body: Part) -> Reply:
    for _ in range(_BUSY_TRIES - 1):
        if not (reply := await side.send(body)).is_busy:
            return reply
        await asyncio.sleep(_BUSY_SECONDS)
    return await side.send(body)
