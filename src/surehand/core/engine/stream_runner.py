"""Starts, steps and releases streams, and passes their pieces on to their jobs."""

from __future__ import annotations

import pickle
import sys
import time
from collections.abc import Iterator, Sequence
from typing import Any, Union

from surehand.core.devices.resources import release_memory
from surehand.core.engine.failures import for_all_callers
from surehand.core.engine.hooks import Hooks
from surehand.core.engine.observer import Observer
from surehand.core.engine.piece_sender import PieceSender
from surehand.core.engine.scheduler import ChunkBudget, Ending, HookContext, JobProgress, QueuedItem
from surehand.core.engine.spans import add_span
from surehand.core.engine.stepper import HookStepper, Stepper, stepper_of
from surehand.core.engine.streams import NOT_STARTED, Stream, StreamScheduler
from surehand.core.errors import ModelFailed, OutOfMemory, RequestError, TooLarge, counted
from surehand.core.logs import logger
from surehand.core.pieces import Answered, Done
from surehand.core.schema import annotations as ann
from surehand.core.schema.signature import Arguments, Signature
from surehand.core.settings import Settings
from surehand.core.telemetry import Metric

MAX_JOINED_BYTES = 256 << 20
"""The limit on the memory of the pieces that wait to be joined, since they may never end."""


class Restart:
    """The item was in a step that failed, and has sent nothing, so it can run again."""


Outcome = Union[Answered, RequestError, Restart]
_Ended = Iterator[tuple[QueuedItem, Outcome]]


def runner_for(
    handler: Any,
    signature: Signature,
    hooks: Hooks,
    settings: Settings,
    budget: ChunkBudget,
    sender: PieceSender,
) -> StreamRunner | None:
    stepper = HookStepper(handler) if signature.is_stream_handler else stepper_of(handler)
    return StreamRunner(stepper, signature, hooks, settings, budget, sender) if stepper else None


class StreamRunner:
    """Every stream that it starts is released exactly once, before its outcome is reported."""

    def __init__(
        self,
        stepper: Stepper,
        signature: Signature,
        hooks: Hooks,
        settings: Settings,
        budget: ChunkBudget,
        sender: PieceSender,
    ) -> None:
        self.scheduler = StreamScheduler(stepper, settings, budget)
        self.steps_taken = 0
        self._joined_bytes = 0
        self._stepper = stepper
        self._start_name, self._step_name, self._release_name = stepper.hook_names
        self._joins_pieces = signature.is_stream_handler
        self._answers_lists = ann.is_sequence(signature.answer_annotation[0])
        self._hooks = hooks
        self._places = settings.max_batch_size
        self._budget = budget
        self._sender = sender

    def takes(self, arguments: Arguments) -> bool:
        parameters = arguments.by_hook["predict"]
        return self._hooks.guard(self._start_name, self._stepper.takes, parameters)

    def piece_of(self, answer: Any) -> Any:
        return self._stepper.piece_of(answer) if self._stepper.sends_pieces else None

    def step(self, observer: Observer, start_seconds: float) -> _Ended:
        """Start new streams for up to this long, take one step, and yield the streams that end."""
        pause_at = time.monotonic() + start_seconds
        for stream in self.scheduler.unstarted():
            if self.scheduler.is_open(stream):  # An earlier item may have failed the job.
                yield from self._start(stream, observer)
            if time.monotonic() >= pause_at:
                break
        if group := self.scheduler.next_step():
            yield from self._step(group, observer)

    def remove(self, progress: JobProgress, observer: Observer, error: RequestError | None) -> None:
        """Release the streams of a job that has ended."""
        for stream in self.scheduler.remove(progress):
            self._close(stream, observer, error)

    def try_item(self, value: Any, context: HookContext) -> None:
        """For the health check: raise if an item cannot start and take one step."""
        if not self.scheduler.has_free_place:
            return
        state = self._new_state(value, context)
        try:
            [result] = self._advance([state])
            if isinstance(result, BaseException):
                raise self._hooks.failure(self._step_name, result)
        finally:
            self._release(state)

    def _new_state(self, value: Any, context: HookContext) -> Any:
        parameters = self._hooks.keywords("predict", context)
        return self._hooks.guard(self._start_name, self._stepper.start, value, parameters)

    def _start(self, stream: Stream, observer: Observer) -> _Ended:
        item, stats = stream.item, stream.job.stats
        observer.before_hook(stream.job, item.position)
        stream.opened = time.monotonic()
        stats.started = stats.started or stream.opened
        try:
            stream.state = self._new_state(item.value, item.progress.context)
        except RequestError as error:
            if isinstance(error, OutOfMemory) and (others := self.scheduler.started()):
                self._lower_budget([*others, stream], observer)
                yield self._end(stream, observer, Restart())
            else:
                yield self._end(stream, observer, error)
        else:
            if not stream.job.streams:
                self._stepper.skip_pieces(stream.state)
            stream.seconds = time.monotonic() - stream.opened
            stats.model_seconds += stream.seconds

    def _advance(self, states: list[Any]) -> Sequence[Any]:
        count = len(states)
        results = self._hooks.guard(self._step_name, self._stepper.step, states)
        if len(results) != count:
            raise ModelFailed(
                f"{self._step_name} got {counted(count, 'state')}. "
                "Return a list with a piece, None, Done or an exception for each."
            )
        return results

    def _step(self, group: list[Stream], observer: Observer) -> _Ended:
        items = [stream.item for stream in group]
        observer.before_predict(sorted(items))
        self._sender.begin(items, observer)
        started = time.monotonic()
        try:
            results = self._advance([stream.state for stream in group])
        except RequestError as error:
            self._measure(group, observer, started)
            is_out_of_memory = isinstance(error, OutOfMemory)
            yield from self._restart_or_fail(group, observer, error)
        else:
            self._measure(group, observer, started)
            for stream, result in zip(group, results):
                if result is not None and self.scheduler.is_open(stream):
                    yield from self._take_result(stream, observer, result)
            return
        finally:
            self._sender.end()
        if is_out_of_memory:
            release_memory()  # The traceback held the step's tensors until now.

    def _measure(self, group: list[Stream], observer: Observer, started: float) -> None:
        self.steps_taken += 1
        seconds = time.monotonic() - started
        # A step with free places might have taken no longer with them filled.
        has_room = self._stepper.is_batched and not self.scheduler.is_full
        for stream in group:
            stream.seconds += seconds / (self._places if has_room else len(group))
        for job in {stream.job for stream in group}:
            job.stats.started = job.stats.started or started
            job.stats.model_seconds += seconds
        observer.measure(Metric.MODEL_SECONDS, seconds)
        observer.measure(Metric.CHUNK_ITEMS, len(group))

    def _restart_or_fail(
        self, group: list[Stream], observer: Observer, error: RequestError
    ) -> _Ended:
        """No state can be stepped again, as the failed step may have advanced some of them."""
        is_shared, is_out_of_memory = len(group) > 1, isinstance(error, OutOfMemory)
        if is_shared:
            logger.warning("A step of %d items failed with %s.", len(group), error.code)
        if is_shared and is_out_of_memory:
            self._lower_budget(group, observer)
        elif is_out_of_memory:
            self._budget.restore()  # One item was too large, so the others need not wait.
        elif is_shared:
            error = for_all_callers(error, self._step_name)
        halves = object(), object()
        for number, stream in enumerate(group):
            if not self.scheduler.is_open(stream):
                continue
            if stream.item.has_sent or not is_shared:
                yield self._end(stream, observer, error)
                continue
            if not is_out_of_memory:
                # A streamed item steps alone, since it cannot run again once it sends a piece.
                own = object() if stream.job.streams else halves[number % 2]
                stream.item.progress.step_groups[stream.item.position] = own
            yield self._end(stream, observer, Restart())

    def _lower_budget(self, streams: list[Stream], observer: Observer) -> None:
        self._budget.lower(len(streams) * max(stream.item.cost for stream in streams))
        observer.measure(Metric.MEMORY_BACKOFFS_TOTAL)

    def _take_result(self, stream: Stream, observer: Observer, result: Any) -> _Ended:
        try:
            if isinstance(result, BaseException):
                raise self._hooks.failure(self._step_name, result)
            piece = result.piece if isinstance(result, Done) else result
            if piece is not None:
                self._add_piece(stream, observer, piece)
        except RequestError as error:
            yield self._end(stream, observer, error)
            return
        if isinstance(result, Done):
            yield self._end(stream, observer, self._answer(stream, observer, result))

    def _add_piece(self, stream: Stream, observer: Observer, piece: Any) -> None:
        job, (_, _, index, progress, _) = stream.job, stream.item
        if self._joins_pieces:
            observer.before_hook(job, index)
            piece, is_text = self._hooks.postprocess_piece(piece, progress.context)
            if piece is None:
                return
            stream.is_text &= is_text
        if job.streams and self._stepper.sends_pieces:
            stream.item.send(piece)
        elif self._joins_pieces:
            self._keep(stream, piece)

    def _keep(self, stream: Stream, piece: Any) -> None:
        size = sys.getsizeof(piece if isinstance(piece, (str, bytes)) else pickle.dumps(piece))
        stream.pieces.append(piece)
        stream.bytes += size
        self._joined_bytes += size
        is_over = self._joined_bytes > MAX_JOINED_BYTES
        if is_over and all(stream.bytes >= each.bytes for each in self.scheduler.started()):
            raise TooLarge(
                "the answer has too many pieces to join. "
                "Ask for it as a stream, with Accept: text/event-stream"
            )

    def _answer(self, stream: Stream, observer: Observer, done: Done) -> Answered:
        job, item, pieces = stream.job, stream.item, stream.pieces
        self._budget.note_success()
        observer.stream_answered(stream.seconds)
        if job.streams or job.wants_usage:
            item.progress.endings[item.position] = Ending(done.usage, self._stepper.sends_pieces)
        if isinstance(done, Answered):
            return done
        if job.streams:
            return Answered()
        is_text = stream.is_text and not self._answers_lists
        return Answered(answer="".join(pieces) if is_text else pieces)

    def _end(
        self, stream: Stream, observer: Observer, outcome: Outcome
    ) -> tuple[QueuedItem, Outcome]:
        self._close(stream, observer, outcome if isinstance(outcome, RequestError) else None)
        return stream.item, outcome

    def _close(self, stream: Stream, observer: Observer, error: RequestError | None) -> None:
        self.scheduler.close(stream)
        self._joined_bytes -= stream.bytes
        if stream.opened:
            add_span(stream.job.stats, "predict", stream.opened, 1, error)
        if stream.state is not NOT_STARTED:
            observer.before_hook(stream.job, stream.item.position)
            self._release(stream.state)

    def _release(self, state: Any) -> None:
        try:
            self._hooks.guard(self._release_name, self._stepper.release, state)
        except RequestError as failure:  # The pieces were right, so the caller is not told.
            logger.error("%s", failure, exc_info=failure.__cause__)
