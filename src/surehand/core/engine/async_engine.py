"""The engine of a handler whose `preprocess` or `postprocess` is async."""

from __future__ import annotations

import inspect
import threading
import time
from collections import deque
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from surehand.core.engine.engine import POLL_SECONDS, SLICE_SECONDS, Engine
from surehand.core.engine.event_loop import EventLoop
from surehand.core.engine.hook_tasks import HookCall, HookTasks, Retry
from surehand.core.engine.scheduler import Job, JobProgress, QueuedItem
from surehand.core.errors import TOO_LATE, DeadlineExceeded, NotReady, RequestError
from surehand.core.schema.signature import Signature, defines
from surehand.core.settings import Settings


class AsyncEngine(Engine):
    """Hands async calls to the event loop, and collects their results at the start of each step.

    Only the hooks run on the loop's thread. The queues, and every plain hook, stay on the thread
    that calls `step`.
    """

    def __init__(
        self, handler: Any, signature: Signature, settings: Settings, loop: EventLoop | None = None
    ) -> None:
        super().__init__(handler, signature, settings, loop)
        self._awaits_preprocess = "preprocess" in signature.async_hooks
        self._awaits_postprocess = "postprocess" in signature.async_hooks
        self._prefetches &= not self._awaits_preprocess
        self._tasks = HookTasks(self.loop, settings.max_concurrency, self._hooks)
        self._overrides_plain = any(
            _overrides_plain(handler, each) for each in signature.async_hooks
        )
        self._quarantined: set[Job] = set()
        self._backlog: dict[Job, deque[HookCall]] = {}
        """A large job's later `preprocess` calls. One starts each time one of its items ends."""
        self._changed = threading.Condition()
        self._next_poll = 0.0

    @property
    def has_work(self) -> bool:
        has_chunks = self._has_runnable_items and self._may_predict
        return bool(self._inbox) or self._tasks.has_ended_calls or has_chunks or self.health.is_due

    @property
    def async_lock(self) -> AbstractContextManager[object]:
        """An async hook holds this while its code runs, but not while it waits."""
        return self._lock if self._takes_turns else nullcontext()

    @property
    def _takes_turns(self) -> bool:
        """Whether async hooks and `predict` may not run at the same time.

        They may not while a quarantined item runs, or a second crash could not be traced to it.
        """
        return self._overrides_plain or bool(self._quarantined)

    @property
    def _may_predict(self) -> bool:
        """`predict` pauses while `postprocess` is behind, or answers would pile up in memory."""
        limit = self.settings.max_concurrency + self.settings.max_batch_size
        return self._tasks.postprocessing < limit

    def _wait_for_work(self, job: Job) -> bool:
        try:
            with self._changed:
                self._changed.notify_all()  # The last step may have ended another thread's job.
                if not (job.done or self.has_work):
                    self._changed.wait_for(lambda: job.done or self.has_work, POLL_SECONDS)
        except BaseException:
            self.cancel(job, NotReady("the engine was interrupted"))
            raise
        return not job.done

    def wake(self) -> None:
        self.observer.wake()
        with self._changed:
            self._changed.notify_all()

    def _work(self) -> None:
        now = time.monotonic()
        if now >= self._next_poll:
            self._next_poll = now + POLL_SECONDS / 2
            for job in [job for job in self._progress if job.deadline <= now]:
                self._finish(job, DeadlineExceeded(TOO_LATE))
            self.watchdog.check_event_loop(self.loop.seconds_blocked())
        had_work = self.has_work
        super()._work()
        if had_work and self._takes_turns:
            self.loop.note_progress()  # The loop may have been waiting for this step's lock.

    def _enqueue(self, progress: JobProgress) -> None:
        if progress.job.alone:
            self._quarantined.add(progress.job)
        if self._awaits_preprocess:
            pending, progress.pending = progress.pending, deque()
            calls = [HookCall(self, "preprocess", progress, *each) for each in pending]
            ahead = self.settings.max_batch_size + self.settings.max_concurrency
            if progress.is_stepped and len(calls) > ahead:
                calls, self._backlog[progress.job] = calls[:ahead], deque(calls[ahead:])
            self._tasks.add(calls)
        super()._enqueue(progress)

    def _run_next(self) -> None:
        pause_at = time.monotonic() + SLICE_SECONDS
        while self._tasks.has_ended_calls and time.monotonic() < pause_at:
            call = self._tasks.take_ended()
            if not call.progress.job.done:
                self._take_result(call)
        if self._may_predict:
            super()._run_next()
        else:
            self._after_taking_items()

    def _after_taking_items(self) -> None:
        if self._awaits_preprocess:
            held_back = self.stream_runner.scheduler.held_back if self.stream_runner else ()
            self._tasks.set_room(self._budget.room(self._batch_queues.values(), held_back))

    def _take_result(self, call: HookCall) -> None:
        progress, index, retry = call.progress, call.index, call.retry
        if call.error:
            self._fail(progress, call.error, index, is_async=True)
        elif call.hook == "postprocess":
            self._answer(progress, index, call.value)
        elif item := self._with_cost(progress, index, call.value):
            if retry:
                retry.items.append(item)
            else:
                self._batch_queues[progress.queue_key].enqueue(item)
                self._fair_queue_of(progress).add(progress)
        if retry:
            retry.missing -= 1
            if not retry.missing:
                self._retries.append(sorted(retry.items))

    def _with_cost(self, progress: JobProgress, index: int, value: Any) -> QueuedItem | None:
        self.observer.before_hook(progress.job, index)
        try:
            cost = self._hooks.cost(value, progress.context)
        except RequestError as error:
            self._fail(progress, error, index)
            return None
        return QueuedItem(-cost, progress.serial, index, progress, value)

    def _deliver(self, chunk: list[QueuedItem], answers: list[Any]) -> None:
        if not self._awaits_postprocess:
            super()._deliver(chunk, answers)
            return
        calls = []
        for (_, _, index, progress, _), answer in zip(chunk, answers):
            try:
                calls.append(
                    HookCall(self, "postprocess", progress, index, self._hooks.copy(answer))
                )
            except RequestError as error:
                self._fail(progress, error, index)
        self._tasks.add(calls)

    def _retry(self, items: list[QueuedItem]) -> None:
        """Each job's items are preprocessed again apart, so a slow hook delays no other job."""
        if not (self._awaits_preprocess and any(item.is_mutable for item in items)):
            super()._retry(items)
            return
        retries: dict[JobProgress, Retry] = {}
        calls = []
        for _, _, index, progress, _ in items:
            try:
                value = self._hooks.validate(progress.job.items[index])
            except RequestError as error:
                self._fail(progress, error, index)
                continue
            retry = retries.setdefault(progress, Retry([], 0))
            retry.missing += 1
            calls.append(HookCall(self, "preprocess", progress, index, value, retry))
        self._tasks.add(calls)

    def _preprocess_again(self, item: QueuedItem) -> QueuedItem | None:
        return item if self._awaits_preprocess else super()._preprocess_again(item)

    def _settle(self, progress: JobProgress, index: int, answer_or_error: Any) -> None:
        if backlog := self._backlog.get(progress.job):
            self._tasks.add([backlog.popleft()])
        super()._settle(progress, index, answer_or_error)

    def _finish(self, job: Job, error: RequestError | None = None) -> None:
        has_calls = error and job in self._progress
        super()._finish(job, error)
        self._quarantined.discard(job)
        self._backlog.pop(job, None)
        if has_calls:
            self._tasks.cancel(job)


def _overrides_plain(handler: Any, hook: str) -> bool:
    """Then `super()` leads to code that counts on no other hook running, such as a tokenizer's."""
    bases = [cls for cls in type(handler).__mro__ if hook in vars(cls) and defines(cls, hook)]
    return not all(inspect.iscoroutinefunction(getattr(cls, hook)) for cls in bases)
