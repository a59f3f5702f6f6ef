"""The engine, which runs requests through a handler in chunks."""

from __future__ import annotations

import math
import os
import threading
import time
from collections import deque
from collections.abc import Hashable, Iterator, Sequence
from contextlib import nullcontext
from typing import Any, Callable

from surehand.core.devices.resources import release_memory, without_gradients
from surehand.core.devices.selection import make_current
from surehand.core.engine.audit import Audit
from surehand.core.engine.event_loop import EventLoop
from surehand.core.engine.failures import for_all_callers, halve, report
from surehand.core.engine.health import HealthCheck
from surehand.core.engine.hooks import Hooks
from surehand.core.engine.model_calls import CallModel, no_other_models
from surehand.core.engine.observer import Observer, measure_chunk
from surehand.core.engine.piece_sender import PieceSender, connect_sender
from surehand.core.engine.prefetch import prefetch_from, prefetches, sorts_by_cost
from surehand.core.engine.scheduler import (
    BatchQueue,
    ChunkBudget,
    ChunkSize,
    Ending,
    FairQueue,
    Job,
    JobProgress,
    QueuedItem,
)
from surehand.core.engine.stepper import usage_of
from surehand.core.engine.stream_runner import Outcome, Restart, StreamRunner, runner_for
from surehand.core.engine.watchdog import Watchdog
from surehand.core.errors import (
    FORKED,
    TOO_LATE,
    CallerLeft,
    DeadlineExceeded,
    ModelFailed,
    NotReady,
    OutOfMemory,
    RequestError,
)
from surehand.core.schema.signature import Signature
from surehand.core.settings import Settings
from surehand.core.telemetry import Metric

# Preprocessing pauses after this long, so that other requests get a turn.
SLICE_SECONDS = 0.1
POLL_SECONDS = 0.1
"""How often the deadlines are checked while every job waits for an async hook or a reader."""


class Engine:
    """A synchronous engine that works in steps, so that a server can add jobs between chunks.

    A job's items are validated when it is admitted, preprocessed a window at a time, grouped into
    chunks for `predict`, and then postprocessed. A chunk that fails is halved and run again, until
    the failure belongs to one job, or to one item of a job that fails by item.

    The items of a handler that streams go to a `StreamRunner` instead of into chunks.
    """

    def __init__(
        self, handler: Any, signature: Signature, settings: Settings, loop: EventLoop | None = None
    ) -> None:
        """`loop` is the one on which an async `load` ran."""
        self.loop = loop or EventLoop(settings.max_concurrency)
        self.call_model: CallModel = no_other_models
        self.handler = handler
        self.signature = signature
        self.settings = settings
        self.watchdog = Watchdog()
        self.observer = Observer()
        self.items_answered = 0
        self.example_answers: Sequence[Any] = ()
        """The answers from warm-up, which show what the model's v2 outputs are."""
        self.runtime = settings.runtime
        """The runtime that the settings ask for, or that was chosen at load."""
        self.fallbacks: Sequence[str] = ()
        """The reasons why the model runs in eager float32 instead of as its settings ask."""
        self.audit: Audit | None = None
        self._hooks = Hooks(handler, signature, self.watchdog)
        self.health = HealthCheck(self._hooks, self.watchdog, self.loop, signature.async_hooks)
        costs_vary = "cost" in signature.hooks and sorts_by_cost(handler)
        self._budget = ChunkBudget(settings.max_batch_size, settings.max_batch_cost, costs_vary)
        self._sender = PieceSender(self.watchdog)
        self._sends_own_pieces = connect_sender(handler, self._sender)
        self.stream_runner = runner_for(
            handler, signature, self._hooks, settings, self._budget, self._sender
        )
        self._streams_turn_ends = 0.0
        self._prefetches = prefetches(handler)
        self._pid = os.getpid()
        self._lock = threading.Lock()
        self._inbox: deque[Job] = deque()
        self._progress: dict[Job, JobProgress] = {}
        self._fair_queue = FairQueue(settings.max_batch_size)
        self._batch_queues: dict[Hashable, BatchQueue] = {}
        self._retries: list[list[QueuedItem]] = []
        self._finished: list[Job] = []

    @property
    def busy(self) -> bool:
        return bool(self._inbox or self._progress) or self.health.is_due

    @property
    def has_work(self) -> bool:
        """Whether a step would do anything now."""
        return bool(self._inbox) or self._has_runnable_items or self.health.is_due

    @property
    def seconds_until_idle_step(self) -> float | None:
        """When the host should call `step` although the engine is not busy, if at all."""
        return self.audit.seconds_until_due() if self.audit else None

    @property
    def _has_runnable_items(self) -> bool:
        has_chunks = bool(self._fair_queue or self._retries)
        return has_chunks or bool(self.stream_runner and self.stream_runner.scheduler.has_work)

    def submit(self, job: Job) -> None:
        # Check for a fork before taking any lock, which one of the parent's threads may have held.
        if os.getpid() != self._pid:
            raise NotReady(FORKED)
        self._inbox.append(job)

    def cancel(self, job: Job, error: RequestError) -> None:
        with self._lock:
            self._in_handler(self._finish, job, error)  # It releases the job's streams.

    def abandon(self, job: Job) -> None:
        """End a job now or in the next step. This is safe in a finalizer, even during a step."""
        job.deadline = 0
        if not job.done and self._lock.acquire(blocking=False):
            try:
                self._in_handler(self._finish, job, CallerLeft())
            finally:
                self._lock.release()

    def limit_chunks(self, limit: ChunkSize) -> None:
        """Keep chunks within this size as well as the settings, until the next call."""
        self._budget.limit = limit

    def step(self) -> list[Job]:
        """Do some work, with at most one chunk and one stream step. Return the jobs that ended."""
        with self._lock:
            self._in_handler(self._work)
            finished, self._finished = self._finished, []
        return finished

    def _in_handler(self, work: Callable[..., None], *arguments: Any) -> None:
        make_current(getattr(self.handler, "device", "cpu"))
        try:
            with without_gradients(), self.audit.precision() if self.audit else nullcontext():
                work(*arguments)
        finally:
            self.watchdog.rest()

    def run(self, jobs: Sequence[Job], cutoff: float = math.inf) -> None:
        """Work until these jobs have ended. Several threads may call this at once.

        `cutoff` is the time at which the server would kill the worker. No step starts if it might
        run past that time.
        """
        for _ in self.steps(jobs, cutoff):
            pass

    def steps(self, jobs: Sequence[Job], cutoff: float = math.inf) -> Iterator[None]:
        """Like `run`, but yield after each step, so that the caller can take the new pieces."""
        for job in jobs:
            self.submit(job)
        slowest_step = 0.0
        for job in jobs:
            while self._wait_for_work(job):
                started = time.monotonic()
                if started + 1.5 * slowest_step >= cutoff:
                    self.cancel(job, DeadlineExceeded(TOO_LATE))
                    break
                try:
                    self.step()
                except BaseException:
                    # Ctrl-C has lost the running chunk, so its jobs would never end.
                    for interrupted in list(self._progress):
                        self.cancel(interrupted, NotReady("the engine was interrupted"))
                    raise
                slowest_step = max(slowest_step, time.monotonic() - started)
                yield

    def _wait_for_work(self, job: Job) -> bool:
        """Return whether the job still needs a step."""
        if not (job.done or job.pieces or self.has_work):
            time.sleep(POLL_SECONDS / 10)  # Streams that nobody reads hold every place.
        return not job.done

    def _work(self) -> None:
        if self.health.is_due:
            runner = self.stream_runner if self.signature.is_stream_handler else None
            self.health.run(runner.try_item if runner else None)
            return
        if self.audit and self.audit.run_if_due(not self.busy, self.observer):
            return
        pause_at = time.monotonic() + SLICE_SECONDS
        while self._inbox and time.monotonic() < pause_at:
            self._admit(self._inbox.popleft())
        while self._fair_queue and self._fair_queue.oldest().job.deadline <= time.monotonic():
            self._finish(self._fair_queue.oldest().job, DeadlineExceeded(TOO_LATE))
        self._run_next()

    def _run_next(self) -> None:
        if self.stream_runner:
            self._run_streams_and_chunk(self.stream_runner)
            return
        chunk = self._take_chunk()
        self._after_taking_items()
        if chunk:
            self._run(chunk)

    def _run_streams_and_chunk(self, runner: StreamRunner) -> None:
        """After a chunk, such as a beam search, the streams get as much time as it took."""
        started = time.monotonic()
        is_streams_turn = started < self._streams_turn_ends and runner.scheduler.has_work
        chunk = [] if is_streams_turn else self._take_chunk()
        while chunk and chunk[0].progress.is_stepped:  # These were in a step that failed.
            runner.scheduler.add(chunk.pop(0))
        self._fill_streams(runner)
        self._after_taking_items()
        if chunk:
            self._run(chunk)
            ended = time.monotonic()
            self._streams_turn_ends = ended + (ended - started)
        for item, outcome in runner.step(self.observer, SLICE_SECONDS):
            self._end_stream(item, outcome)

    def _take_chunk(self) -> list[QueuedItem]:
        return self._next_retry() if self._retries else self._next_chunk()

    def _after_taking_items(self) -> None:
        """Called before the model runs, when the batch queues may have room again."""

    def _fill_streams(self, runner: StreamRunner) -> None:
        """Preprocess items for the free places, whatever their parameters."""
        pause_at = time.monotonic() + SLICE_SECONDS
        for job, error in runner.scheduler.expired().items():
            self._finish(job, error)
        while progress := runner.scheduler.next_job():
            queue = self._batch_queues[progress.queue_key]
            if progress.job.deadline <= time.monotonic():
                self._finish(progress.job, DeadlineExceeded(TOO_LATE))
            elif not progress.queued:
                self._preprocess_window(progress, queue, pause_at)
            if progress.queued:
                runner.scheduler.add(queue.take_item(progress))
            if time.monotonic() >= pause_at:
                return

    def _end_stream(self, item: QueuedItem, outcome: Outcome) -> None:
        if isinstance(outcome, RequestError):
            self._fail(item.progress, outcome, item.position)
        elif isinstance(outcome, Restart):
            self._retry([item])
        elif self.signature.is_stream_handler:  # Each piece has been through postprocess.
            self._answer(item.progress, item.position, outcome.answer)
        else:
            self._deliver([item], [outcome.answer])

    def _fair_queue_of(self, progress: JobProgress) -> FairQueue:
        if self.stream_runner and progress.is_stepped:
            return self.stream_runner.scheduler.jobs
        return self._fair_queue

    def _admit(self, job: Job) -> None:
        """Validate a job's parameters and all its items, and then queue it."""
        if job.done:
            return
        try:
            arguments = self.signature.bind(job.parameters)
            is_stepped = self.stream_runner and self.stream_runner.takes(arguments)
        except RequestError as error:
            self._finish(job, error)
            return
        if not len(job.items):
            self._finish(job)
            return
        job.answers = [None] * len(job.items)
        serial, chunk_items = next(self._fair_queue.serials), self.settings.max_batch_size
        progress = JobProgress(job, serial, arguments, chunk_items)
        progress.is_stepped = bool(is_stepped)
        for index, item in enumerate(job.items):
            self.observer.before_hook(job, index)
            try:
                progress.pending.append((index, self._hooks.validate(item)))
            except RequestError as error:
                self._fail(progress, error, index)
                if job.done:
                    return
        self._enqueue(progress)

    def _enqueue(self, progress: JobProgress) -> None:
        self._progress[progress.job] = progress
        self._fair_queue_of(progress).add(progress)
        if progress.queue_key not in self._batch_queues:
            self._batch_queues[progress.queue_key] = BatchQueue()
        self._batch_queues[progress.queue_key].add(progress)

    def _next_chunk(self) -> list[QueuedItem]:
        if not (progress := self._fair_queue.take()):
            return []
        if progress.job.deadline <= time.monotonic():
            self._finish(progress.job, DeadlineExceeded(TOO_LATE))
            return []
        queue = self._batch_queues[progress.queue_key]
        pause_at = time.monotonic() + SLICE_SECONDS
        if not progress.queued:
            self._preprocess_window(progress, queue, pause_at)
        if not progress.queued:
            return []
        while queue.to_preprocess and len(queue) < self._budget.window_items:
            if time.monotonic() >= pause_at:
                break
            self._preprocess_window(next(iter(queue.to_preprocess)), queue, pause_at)
        chunk = queue.take_chunk(progress, self._budget)
        if self._prefetches:  # The handler can prepare the next window while this chunk runs.
            following = progress if progress.pending else next(iter(queue.to_preprocess), None)
            if following:
                prefetch_from(following, queue, self.handler, self._budget.window_items)
        return chunk

    def _preprocess_window(self, progress: JobProgress, queue: BatchQueue, pause_at: float) -> None:
        """Preprocess the job's next window of items, or as many as fit before `pause_at`."""
        hooks, budget, context = self._hooks, self._budget, progress.context
        while True:
            index, value = progress.pending[0]
            self.observer.before_hook(progress.job, index)
            if self._prefetches:
                prefetch_from(progress, queue, self.handler, budget.window_items)
            try:
                value = hooks.preprocess(value, context)
                cost = hooks.cost(value, context)
            except RequestError as error:
                self._fail(progress, error, index)
                if progress.job.done:
                    return
            else:
                progress.window.append(QueuedItem(-cost, progress.serial, index, progress, value))
                progress.window_cost += cost
            progress.pending.popleft()
            del progress.prefetched[-1:]
            is_full = (
                progress.is_stepped  # Streams start one by one, so sorting gains nothing.
                or len(progress.window) >= budget.window_items
                or progress.window_cost >= budget.window_cost
            )
            if is_full or not progress.pending:
                queue.enqueue_window(progress)
                return
            if time.monotonic() >= pause_at:
                return

    def _run(self, chunk: list[QueuedItem]) -> None:
        self.observer.before_predict(chunk)
        self._sender.begin(chunk, self.observer)
        started = time.monotonic()
        try:
            contexts = [item.progress.context for item in chunk]
            answers = self._hooks.predict([item.value for item in chunk], contexts)
            if not self._sends_own_pieces:
                for item, answer in zip(chunk, answers):
                    if item.progress.job.streams or item.progress.job.wants_usage:
                        self._hooks.guard("predict", self._note_ending, item, answer)
        except RequestError as error:
            measure_chunk(self.observer, chunk, started, error)
            out_of_memory = isinstance(error, OutOfMemory)
            self._split_or_fail(chunk, error)
        else:
            measure_chunk(self.observer, chunk, started, None)
            self._budget.note_success()
            self._deliver(chunk, answers)
            return
        finally:
            self._sender.end()
        if out_of_memory:
            # Free memory after the except block, because the traceback holds the chunk's tensors.
            release_memory()

    def _note_ending(self, item: QueuedItem, answer: Any) -> None:
        job = item.progress.job
        usage = usage_of(self.handler, item.value, answer) if job.wants_usage else None
        piece = self.stream_runner.piece_of(answer) if self.stream_runner and job.streams else None
        item.progress.endings[item.position] = Ending(usage, piece is not None, piece)

    def _deliver(self, chunk: list[QueuedItem], answers: list[Any]) -> None:
        for (_, _, index, progress, _), answer in zip(chunk, answers):
            if progress.job.done:
                continue
            self.observer.before_hook(progress.job, index)
            try:
                self._answer(progress, index, self._hooks.postprocess(answer, progress.context))
            except RequestError as error:
                self._fail(progress, error, index)

    def _answer(self, progress: JobProgress, index: int, answer: Any) -> None:
        self.health.note_answer(progress.job.items[index], progress.context)
        if self.audit:
            self.audit.note_answer(progress.job, index, answer)
        self.items_answered += 1
        if progress.endings:
            answer = progress.endings.pop(index).apply(progress.job, index, answer)
        self._settle(progress, index, answer)

    def _settle(self, progress: JobProgress, index: int, answer_or_error: Any) -> None:
        progress.job.answers[index] = answer_or_error
        progress.job.answered.append(index)
        progress.unanswered -= 1
        if not progress.unanswered:
            self._finish(progress.job)

    def _split_or_fail(self, chunk: list[QueuedItem], error: RequestError) -> None:
        """Queue the halves of a failed chunk or, if it cannot be halved, fail its request."""
        if any(item.has_sent for item in chunk):
            self._fail_streams(chunk, error)
            return
        halves = halve(chunk, error)
        if isinstance(error, OutOfMemory) and halves:
            self._budget.lower(len(chunk) * chunk[0].cost)
            self.observer.measure(Metric.MEMORY_BACKOFFS_TOTAL)
        elif isinstance(error, OutOfMemory):
            self._budget.restore()  # One item was too large, so other chunks need not shrink.
        if not halves:
            self._fail(chunk[0].progress, error, chunk[0].position if len(chunk) == 1 else None)
        for half in halves:
            self._retry(half)

    def _fail_streams(self, chunk: list[QueuedItem], error: RequestError) -> None:
        """Fail the items that have sent a piece, and run the others again."""
        error = for_all_callers(error, "predict") if len(chunk) > 1 else error
        for item in chunk:
            if item.has_sent:
                self._fail(item.progress, error, item.position)
        if unsent := [item for item in chunk if not item.has_sent]:
            self._retry(unsent)

    def _retry(self, items: list[QueuedItem]) -> None:
        self._retries.append(items)

    def _next_retry(self) -> list[QueuedItem]:
        waiting = [item for item in self._retries.pop() if not item.progress.job.done]
        if not waiting:
            return []
        capacity = self._budget.capacity(waiting[0].cost)
        pause_at = time.monotonic() + SLICE_SECONDS
        chunk: list[QueuedItem | None] = []
        for item in waiting[:capacity]:
            chunk.append(self._preprocess_again(item))
            if time.monotonic() >= pause_at:
                break
        if len(chunk) < len(waiting):
            self._retries.append(waiting[len(chunk) :])
        return [item for item in chunk if item and not item.progress.job.done]

    def _preprocess_again(self, item: QueuedItem) -> QueuedItem | None:
        """Rebuild an item's value, which the failed call may have changed. None if that fails."""
        job = item.progress.job
        if not item.is_mutable or job.done:
            return item
        self.observer.before_hook(job, item.position)
        try:
            value = self._hooks.validate(job.items[item.position])
            value = self._hooks.preprocess(value, item.progress.context)
        except RequestError as error:
            self._fail(item.progress, error, item.position)
            return None
        return item._replace(value=value)

    def _fail(
        self, progress: JobProgress, error: RequestError, index: int | None, is_async: bool = False
    ) -> None:
        """Fail the item or, unless the job fails by item, the whole job."""
        job = progress.job
        if job.done:
            return
        if isinstance(error, (ModelFailed, OutOfMemory)) and not is_async:
            self.health.note_failure()
        located = report(progress, error, index, self.settings.error_details)
        if job.fails_items and index is not None:
            self._settle(progress, index, located)
        else:
            self._finish(job, located)

    def _finish(self, job: Job, error: RequestError | None = None) -> None:
        if job.done:
            return
        progress = self._progress.pop(job, None)
        if progress:
            self._fair_queue.discard(progress)
            if self.stream_runner and progress.is_stepped:
                self.stream_runner.remove(progress, self.observer, error)
            queue = self._batch_queues[progress.queue_key]
            queue.remove(progress)
            if not queue.jobs:
                del self._batch_queues[progress.queue_key]
        if not self._progress:
            self._retries.clear()
        if error:
            job.error, job.answers, job.answered = error, [], []
        job.done = True
        self._finished.append(job)
