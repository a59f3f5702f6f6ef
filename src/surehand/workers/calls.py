"""Carries `surehand.call` from a worker to the front end, and its answers back."""

from __future__ import annotations

import asyncio
import itertools
from collections.abc import Awaitable, Callable
from typing import Any

from surehand.core.engine.scheduler import Job
from surehand.core.errors import CallFailed, RequestError
from surehand.core.protocol.long_json import dump_answers
from surehand.core.protocol.messages import as_request_error
from surehand.workers.ipc import CallResult, CancelCall, StartCall
from surehand.workers.request import InflightRequest

_Reply = Callable[[CallResult], None]
RunCall = Callable[[InflightRequest, StartCall], Awaitable[list[Any]]]


class CallSender:
    """The worker's side. It runs on the event loop of the async hooks."""

    def __init__(
        self, send: Callable[[object], None], shard_id_of: Callable[[Job], int | None]
    ) -> None:
        self._send = send
        self._shard_id_of = shard_id_of
        self._call_ids = itertools.count()
        self._outcomes: dict[int, asyncio.Future[bytes | RequestError]] = {}

    async def call_model(
        self, job: Job, model: str, items: list[Any], parameters: dict[str, Any]
    ) -> bytes:
        if (shard_id := self._shard_id_of(job)) is None:
            raise CallFailed("the request has ended. Await surehand.call before the hook returns")
        call_id = next(self._call_ids)
        self._outcomes[call_id] = asyncio.get_running_loop().create_future()
        try:
            self._send(StartCall(call_id, shard_id, model, items, parameters))
            outcome = await self._outcomes[call_id]
        except asyncio.CancelledError:
            self._send(CancelCall(call_id))
            raise
        finally:
            del self._outcomes[call_id]
        if isinstance(outcome, RequestError):
            raise outcome
        return outcome

    def deliver(self, result: CallResult) -> None:
        if (outcome := self._outcomes.get(result.call_id)) and not outcome.done():
            outcome.set_result(result.outcome)


class CallReceiver:
    """The front end's side, for one worker."""

    def __init__(self, run: RunCall) -> None:
        self._run = run
        self._tasks: dict[int, asyncio.Future[None]] = {}

    def start(self, caller: InflightRequest, call: StartCall, reply: _Reply) -> None:
        task = self._tasks[call.call_id] = asyncio.ensure_future(self._answer(caller, call, reply))
        task.add_done_callback(lambda _: self._tasks.pop(call.call_id))

    def cancel(self, call_id: int) -> None:
        if task := self._tasks.get(call_id):
            task.cancel()

    def cancel_all(self) -> None:
        for task in self._tasks.values():
            task.cancel()

    async def _answer(self, caller: InflightRequest, call: StartCall, reply: _Reply) -> None:
        outcome: bytes | RequestError
        try:
            outcome = await asyncio.to_thread(dump_answers, await self._run(caller, call))
        except Exception as error:
            outcome = as_request_error(error)
        reply(CallResult(call.call_id, outcome))
