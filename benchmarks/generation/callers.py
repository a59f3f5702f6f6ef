"""The load: how each server is asked for a text, and the workloads that ask."""

from __future__ import annotations

import asyncio
import json
import time
from collections.abc import AsyncIterator, Sequence
from contextlib import aclosing, asynccontextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import aiohttp

CALLERS = 16
RUNNING_STREAMS = 8
_STREAM_TOKENS = 256
_TIMEOUT = aiohttp.ClientTimeout(total=600)


class Failed(Exception):
    """A server refused a request, or did not finish its answer."""


@dataclass
class Completions:
    """OpenAI's route for plain completions."""

    url: str
    fields: dict[str, Any] = field(default_factory=dict)
    """With `stream` among them, even a whole answer is read as a stream."""

    def request(self, prompt: str, limit: int, stream: bool) -> dict[str, Any]:
        body = {"prompt": prompt, "max_tokens": limit, "temperature": 0, "stream": stream}
        return {"url": f"{self.url}/v1/completions", "json": self.fields | body}

    def text(self, document: dict[str, Any]) -> str:
        return "".join(choice["text"] for choice in document["choices"])


@dataclass
class Predictions:
    """surehand's v1 route, which the release has too."""

    url: str
    parameters: dict[str, Any] = field(default_factory=dict)

    def request(self, prompt: str, limit: int, stream: bool) -> dict[str, Any]:
        return {
            "url": f"{self.url}/v1/models/model:predict",
            "json": {
                "instances": [prompt],
                "parameters": {"max_new_tokens": limit} | self.parameters,
            },
            "headers": {"accept": "text/event-stream"} if stream else {},
        }

    def text(self, document: dict[str, Any]) -> str:
        if "piece" in document:
            return document["piece"]
        [answer] = document["predictions"]
        return (answer[0] if isinstance(answer, list) else answer)["generated_text"]


class Caller:
    def __init__(self, session: aiohttp.ClientSession, route: Completions | Predictions) -> None:
        self._session, self._route = session, route

    async def answer(self, prompt: str, limit: int) -> str:
        if isinstance(self._route, Completions) and self._route.fields.get("stream"):
            return "".join([piece async for piece in self.pieces(prompt, limit)])
        async with self._post(prompt, limit, stream=False) as response:
            return self._text(await response.read())

    async def pieces(self, prompt: str, limit: int) -> AsyncIterator[str]:
        """Yield each piece that has text. Closing this early drops the connection."""
        async with self._post(prompt, limit, stream=True) as response:
            if response.content_type != "text/event-stream":
                raise Failed(f"It answered with {response.content_type}, not with a stream.")
            async for line in response.content:
                is_event = line.startswith(b"data:") and line[5:].strip() != b"[DONE]"
                if is_event and (text := self._text(line[5:])):
                    yield text

    @asynccontextmanager
    async def _post(self, prompt: str, limit: int, stream: bool) -> AsyncIterator[Any]:
        try:
            async with self._session.post(**self._route.request(prompt, limit, stream)) as response:
                if response.status != 200:
                    raise Failed(f"It answered {response.status}: {(await response.text())[:300]}")
                yield response
        except (aiohttp.ClientError, asyncio.TimeoutError) as error:
            raise Failed(repr(error)) from error

    def _text(self, content: bytes) -> str:
        document = json.loads(content)
        if "error" in document:
            raise Failed(f"It sent an error: {document['error']}")
        return self._route.text(document)


@asynccontextmanager
async def calling(route: Completions | Predictions) -> AsyncIterator[Caller]:
    # A connection for each request, since llama.cpp closes some that the client would reuse.
    connector = aiohttp.TCPConnector(force_close=True)
    async with aiohttp.ClientSession(connector=connector, timeout=_TIMEOUT) as session:
        yield Caller(session, route)


class Work(NamedTuple):
    answers: list[tuple[str, str]]
    """Each prompt, with its text."""
    seconds: float


async def share(
    caller: Caller, prompts: Sequence[str], limit: int, callers: int, enough: int | None = None
) -> Work:
    """Each caller takes the next prompt once it has its answer, until `enough` or all have one."""
    waiting, answers = iter(prompts), []
    is_enough = asyncio.Event()

    async def call() -> None:
        for prompt in waiting:
            answers.append((prompt, await caller.answer(prompt, limit)))
            if len(answers) == min(enough or len(prompts), len(prompts)):
                is_enough.set()

    started = time.perf_counter()
    await _beside([call() for _ in range(callers)], is_enough.wait())
    return Work(answers, time.perf_counter() - started)


async def first_token_waits(
    caller: Caller, prompts: Sequence[str], running: Sequence[str] = ()
) -> list[float]:
    """The seconds to each prompt's first piece, while a stream runs for each of `running`."""
    begun = [asyncio.Event() for _ in running]

    async def keep_streaming(prompt: str, has_begun: asyncio.Event) -> None:
        while True:
            async with aclosing(caller.pieces(prompt, _STREAM_TOKENS)) as pieces:
                async for _ in pieces:
                    has_begun.set()
            if not has_begun.is_set():
                raise Failed("A stream ended without any text.")

    async def probe() -> list[float]:
        for event in begun:
            await event.wait()
        waits = []
        for number, prompt in enumerate(prompts):
            # Otherwise every newcomer would arrive just as a step begins.
            await asyncio.sleep(0.02 + number * 0.037 % 0.1)
            started = time.perf_counter()
            arrivals = [time.perf_counter() async for _ in caller.pieces(prompt, 2)]
            if not arrivals:
                raise Failed("A stream ended without any text.")
            waits.append(arrivals[0] - started)
        return waits

    return await _beside(list(map(keep_streaming, running, begun)), probe())


async def _beside(others: list[Any], main: Any) -> Any:
    """Return the result of `main`, and cancel the others. A failure of any of them is raised."""
    pending = tasks = [asyncio.create_task(each) for each in (main, *others)]
    try:
        while not tasks[0].done():
            done, pending = await asyncio.wait(pending, return_when=asyncio.FIRST_COMPLETED)
            for task in done:
                task.result()
        return tasks[0].result()
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
