"""The event loop that a handler's async hooks share, on a thread of its own."""

from __future__ import annotations

import asyncio
import sys
import threading
import time
import traceback
import weakref
from collections.abc import Awaitable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Callable, TypeVar

from surehand.core.logs import logger

_STACK_FRAMES = 20
# These are for `asyncio.to_thread`, and start only when needed. A cancelled call keeps its thread.
_THREADS_PER_CALL = 16
_Result = TypeVar("_Result")


class EventLoop:
    """The thread starts on first use, so a handler with no async hook has none."""

    def __init__(self, max_concurrency: int) -> None:
        self._max_threads = _THREADS_PER_CALL * max_concurrency
        self._loop: asyncio.AbstractEventLoop | None = None
        self._thread: threading.Thread | None = None
        self._asked_at: float | None = None
        self._awaited: Awaitable[Any] | None = None

    def call_soon(self, function: Callable[..., object], *arguments: object) -> None:
        self._started().call_soon_threadsafe(function, *arguments)

    def run(self, work: Awaitable[_Result], timeout: float | None = None) -> _Result:
        """Wait, on another thread, for the result. After `timeout`, cancel the work and raise."""

        async def outcome() -> tuple[Any, BaseException | None]:
            try:
                return await work, None
            except BaseException as error:  # asyncio would not pass a SystemExit on.
                return None, error

        future = asyncio.run_coroutine_threadsafe(outcome(), self._started())
        self._awaited = work
        try:
            result: _Result
            result, error = future.result(timeout)
        finally:
            self._awaited = None
            future.cancel()
        if error:
            raise error
        return result

    def stack_of_run(self) -> str:
        """Where the work that `run` waits for has got to. It is empty outside `run`."""
        work = self._awaited
        if work is None or not self._thread:
            return ""
        if getattr(work, "cr_running", False):
            frame = sys._current_frames()[self._thread.ident or 0]
            return "".join(traceback.format_stack(frame, _STACK_FRAMES)).rstrip()
        return stack_of(work)

    def seconds_blocked(self) -> float:
        """Ask this often. It says for how long code has kept the loop from responding."""
        now, asked_at = time.monotonic(), self._asked_at
        if asked_at is None:
            asked_at = self._asked_at = now
            self.call_soon(self.note_progress)
        return now - asked_at

    def note_progress(self) -> None:
        self._asked_at = None

    def _started(self) -> asyncio.AbstractEventLoop:
        if self._loop is None:
            loop = self._loop = asyncio.new_event_loop()
            loop.set_default_executor(ThreadPoolExecutor(self._max_threads, "asyncio"))
            self._thread = threading.Thread(
                target=_run_until_stopped, args=(loop,), name="async-hooks", daemon=True
            )
            self._thread.start()
            weakref.finalize(self, loop.call_soon_threadsafe, loop.stop).atexit = False
        return self._loop


def _run_until_stopped(loop: asyncio.AbstractEventLoop) -> None:
    asyncio.set_event_loop(loop)
    while not loop.is_closed():
        try:
            loop.run_forever()
        except (SystemExit, KeyboardInterrupt):  # asyncio lets only these two stop a loop.
            logger.exception("A task that the handler started tried to end the worker.")
        else:
            loop.close()


def stack_of(work: object) -> str:
    """Format the chain of awaits at which a coroutine is suspended."""
    frames = []
    while frame := getattr(work, "cr_frame", None):
        if not frame.f_globals.get("__name__", "").startswith("surehand.core.engine."):
            frames.append((frame, frame.f_lineno))
        work = getattr(work, "cr_await", None)
    return "".join(traceback.StackSummary.extract(frames[-_STACK_FRAMES:]).format()).rstrip()
