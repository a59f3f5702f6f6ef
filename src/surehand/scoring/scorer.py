"""Getting each row's answer from a worker pool, and telling a row's failure from the run's."""

from __future__ import annotations

import asyncio
import itertools
import time
from collections import deque
from collections.abc import AsyncGenerator, Callable, Iterator, Mapping, Sequence
from typing import Any

from surehand.core.engine.model_info import ModelInfo
from surehand.core.errors import DeadlineExceeded, RequestError, SetupError, WorkerDied
from surehand.core.protocol.messages import error_document
from surehand.core.settings import MAX_TIMEOUT_SECONDS
from surehand.core.telemetry import Measure, Metric, RequestStats
from surehand.scoring.items import example_of
from surehand.scoring.rows import Row
from surehand.workers.pool import PoolMetrics, WorkerPool

# The run bounds its own queue, and a request may wait in it for any time.
NO_LIMITS = {"timeout": MAX_TIMEOUT_SECONDS, "max_items": 2**30, "max_queue": 2**30}
# The engine sorts 32 chunks at a time. As many again keep it full while the oldest rows finish.
_CHUNKS_PER_WORKER = 64
_ROWS_PER_WORKER = (256, 8192)
_BYTES_PER_WORKER = 128_000_000
_BYTES_PER_REQUEST = 16_000_000
_FEWEST_FOR_OUTAGE = 3
_LABEL = "item"


class Activity(PoolMetrics):
    """Notes when the pool last did anything."""

    def __init__(self) -> None:
        self.last_at = time.monotonic()

    def measure(self, metric: Metric, value: float = 1, label: str = "", /) -> None:
        self.last_at = time.monotonic()


class _UnloggedStats(RequestStats):
    """A server logs each request that waits long. Here all of them do, by design."""

    def end(self, model: str, error: RequestError | None, measure: Measure, **more: str) -> None:
        measure(Metric.REQUESTS_TOTAL, 1, error.code if error else "ok")


class Scorer:
    def __init__(
        self,
        pool: WorkerPool,
        info: ModelInfo,
        activity: Activity,
        parameters: Mapping[str, Any],
        timeout: float,
    ) -> None:
        """`timeout` limits how long the pool may do nothing, as when an async hook hangs."""
        self._pool, self._info, self._activity = pool, info, activity
        self._parameters, self._timeout = parameters, timeout
        self.known_good = info.sample if info.examples else []
        """A list of one item that has been answered, if any has."""

    async def check_parameters(self) -> None:
        try:
            await self._request([], self._parameters)
        except RequestError as error:
            if error.status >= 500:
                raise _stopped(f"The run has stopped: {error}") from None
            problem = str(error).replace('Add it to "parameters"', "Give it as NAME=VALUE")
            raise SetupError(f"--parameter: {problem.rstrip('.')}.") from None

    async def needs_column_names(self) -> bool:
        """SklearnModel's example is a list even if it has names. Its refusal of {} tells."""
        items = self._info.interface.items
        is_unclear = items.takes_text and items.takes_object(())
        if not (is_unclear and isinstance(example_of(self._info), list)):
            return False
        (refusal,) = await self._submit([{}], self._parameters)
        return isinstance(refusal, RequestError) and "the column " in str(refusal)

    async def score(
        self, rows: Iterator[Row], make_item: Callable[[Row], Any]
    ) -> AsyncGenerator[list[dict[str, Any]], None]:
        """Yield the rows' results in order, a few at a time.

        A request is one chunk's worth of rows, so that a kill loses little. The engine still sorts
        the items of all its requests together. But a model that budgets its chunks by cost gets
        as many rows as the engine sorts at once, since that leaves half as much padding.
        """
        size, workers = self._pool.settings.max_batch_size, len(self._pool.workers) or 1
        fewest, most = _ROWS_PER_WORKER
        max_rows = workers * max(2 * size, fewest, min(most, _CHUNKS_PER_WORKER * size))
        groups = _groups(rows, max_rows // 2 if self._pool.settings.max_batch_cost else size)
        waiting: deque[tuple[asyncio.Task[list[dict[str, Any]]], int, int]] = deque()
        held_rows = held_bytes = 0
        try:
            for number in itertools.count():
                group = next(groups, None)
                if group:
                    task = asyncio.create_task(self._results_of(group, make_item, number == 0))
                    waiting.append((task, len(group), sum(row.size for row in group)))
                    held_rows, held_bytes = held_rows + len(group), held_bytes + waiting[-1][2]
                while waiting and (
                    not group or held_rows >= max_rows or held_bytes >= workers * _BYTES_PER_WORKER
                ):
                    results = await waiting[0][0]
                    _, count, byte_count = waiting.popleft()
                    held_rows, held_bytes = held_rows - count, held_bytes - byte_count
                    yield results
                if not group:
                    return
        finally:
            for task, _, _ in waiting:
                task.cancel()
            await asyncio.gather(*(task for task, _, _ in waiting), return_exceptions=True)

    async def _results_of(
        self, rows: list[Row], make_item: Callable[[Row], Any], is_first: bool
    ) -> list[dict[str, Any]]:
        outcomes: list[Any] = []
        for row in rows:
            try:
                outcomes.append(make_item(row))
            except RequestError as error:
                outcomes.append(error)
        places = [at for at, each in enumerate(outcomes) if not isinstance(each, RequestError)]
        items = [outcomes[at] for at in places]
        answers = await self._answer(items) if items else []
        if is_first:
            await self._blame_parameters(items, answers)
        for at, answer in zip(places, answers):
            outcomes[at] = answer
        return list(map(_result_of, rows, outcomes))

    async def _answer(self, items: list[Any]) -> list[Any]:
        """Run the rows that the model failed on once more, beside an item that it has answered.

        If that fails too, the fault is not in the rows: a database may be down.
        """
        answers = await self._submit(items, self._parameters)
        failed = [at for at, answer in enumerate(answers) if _may_pass(answer)]
        good = [item for item, each in zip(items, answers) if not isinstance(each, RequestError)]
        self.known_good = good[:1] or self.known_good
        if failed and self.known_good:
            again = [*(items[at] for at in failed), *self.known_good]
            *retried, check = await self._submit(again, self._parameters)
            if _may_pass(check):
                raise _stopped(
                    f"The model now fails on an item that it had answered: {_text(check)}"
                )
            for at, answer in zip(failed, retried):
                answers[at] = answer
        elif len(items) >= _FEWEST_FOR_OUTAGE and all(map(_is_unavailable, answers)):
            raise _stopped(f"The handler cannot answer any row now: {_text(answers[0])}")
        return answers

    async def _blame_parameters(self, items: list[Any], answers: list[Any]) -> None:
        """A hook may refuse a parameter's value, and that looks like a failure of every row."""
        if not (self._parameters and items and _all_failed(answers)):
            return
        if len(set(map(str, answers))) > 1:
            return
        if self.known_good:
            is_theirs = _all_failed(await self._submit(self.known_good, self._parameters))
        else:
            try:
                is_theirs = not _all_failed(await self._request(items, {}))
            except RequestError:  # A parameter is required, so the rows cannot run without.
                is_theirs = False
        if is_theirs:
            raise SetupError(f"--parameter: the handler refuses it: {_text(answers[0])}")

    async def _submit(self, items: Sequence[Any], parameters: Mapping[str, Any]) -> list[Any]:
        request = asyncio.ensure_future(self._request(items, parameters))
        self._activity.last_at = time.monotonic()
        try:
            while (left := self._activity.last_at + self._patience() - time.monotonic()) > 0:
                if (await asyncio.wait([request], timeout=left))[0]:
                    return request.result()
            request.cancel()
            alone = [self._answer_by_deadline(item, parameters) for item in items]
            outcomes = await asyncio.gather(*alone, return_exceptions=True)
            return [_unless_raised(each) for each in outcomes]
        except RequestError as error:
            raise _stopped(f"The run has stopped: {error}") from None
        finally:
            if not request.cancel() and not request.cancelled():
                request.exception()  # Otherwise asyncio logs an error that nobody awaited.

    def _patience(self) -> float:
        """A chunk, or the load of a new worker, may rightly take longer than `timeout`."""
        limit = max(self._timeout, self._pool.settings.chunk_timeout + 1)
        return limit if self._pool.ready else self._pool.reload_timeout(limit) or limit

    async def _answer_by_deadline(self, item: Any, parameters: Mapping[str, Any]) -> list[Any]:
        if not self._pool.ready:
            raise _stopped("The model has not loaded again within timeout")
        try:
            return await self._request([item], parameters, time.monotonic() + self._patience())
        except DeadlineExceeded:
            if not self._pool.ready:
                raise
            return [DeadlineExceeded("the handler did not answer this row within timeout")]

    async def _request(
        self, items: Sequence[Any], parameters: Mapping[str, Any], deadline: float | None = None
    ) -> list[Any]:
        with self._pool.open_request(_UnloggedStats(), deadline) as request:
            self._pool.check_capacity()
            return await self._pool.submit(
                items, parameters, item_label=_LABEL, request=request, fails_items=True
            )


def _stopped(cause: str) -> SetupError:
    return SetupError(f"{cause.rstrip('.')}. When that is mended, run the same command to resume.")


def _groups(rows: Iterator[Row], size: int) -> Iterator[list[Row]]:
    group: list[Row] = []
    total = 0
    for row in rows:
        group.append(row)
        total += row.size
        if len(group) >= size or total >= _BYTES_PER_REQUEST:
            yield group
            group, total = [], 0
    if group:
        yield group


def _unless_raised(outcome: list[Any] | BaseException) -> Any:
    if isinstance(outcome, BaseException):
        raise outcome
    return outcome[0]


def _may_pass(answer: Any) -> bool:
    """Whether a failure may not be the item's. The pool has traced a crash or a hang to it."""
    if not isinstance(answer, RequestError) or isinstance(answer, (WorkerDied, DeadlineExceeded)):
        return False
    return answer.status >= 500 or answer.status == 429


def _is_unavailable(answer: Any) -> bool:
    return isinstance(answer, RequestError) and answer.status in (429, 502, 503)


def _all_failed(answers: list[Any]) -> bool:
    return all(isinstance(each, RequestError) for each in answers)


def _text(error: RequestError) -> str:
    return str(error).removeprefix(f"{_LABEL}: ").replace("The server's log", "The log")


def _result_of(row: Row, outcome: Any) -> dict[str, Any]:
    result: dict[str, Any] = {} if row.file is None else {"file": row.file}
    if isinstance(outcome, RequestError):
        result.update(error_document(outcome), error=_text(outcome))
    else:
        result["answer"] = outcome
    return result
