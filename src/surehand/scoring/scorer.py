"""Getting each row's result in order, and telling a row's failure from the run's."""

from __future__ import annotations

import asyncio
import itertools
from collections import deque
from collections.abc import AsyncGenerator, Callable, Mapping
from typing import Any

from surehand.core.errors import (
    DeadlineExceeded,
    RequestError,
    SetupError,
    UnknownModel,
    WorkerDied,
)
from surehand.core.protocol.messages import error_document
from surehand.scoring.rows import Input, Row, in_batches
from surehand.scoring.submitter import Submitter, stopped, text_of

# The engine sorts 32 chunks at a time. As many again keep it full while the oldest rows finish.
_CHUNKS_PER_WORKER = 64
_ROWS_PER_WORKER = (256, 8192)
_BYTES_PER_WORKER = 128_000_000
_BYTES_PER_REQUEST = 16_000_000
_SAMPLED_ROWS = 32
# If no sampled row is answered, this many failures stop the run. Fewer do if they name an outage.
_FEWEST_FAILED, _FEWEST_UNAVAILABLE = 16, 3
_UNAVAILABLE = (429, 502, 503)
_KEEP_GOING = "If the rows are at fault, add --keep-going."


async def check_parameters(submitter: Submitter, parameters: Mapping[str, Any]) -> None:
    try:
        await submitter.request([], parameters)
    except RequestError as error:
        if error.status >= 500:
            raise stopped(f"The run has stopped: {error}") from None
        problem = str(error).replace('Add it to "parameters"', "Give it as NAME=VALUE")
        raise SetupError(f"--parameter: {problem}") from None


class Scorer:
    """Before a row is blamed for a 5xx, the model must answer a control: a row that it can answer.

    With `keeps_going`, every failure is its row's.
    """

    def __init__(
        self,
        submitter: Submitter,
        source: Input,
        make_item: Callable[[Row], Any],
        parameters: Mapping[str, Any],
        keeps_going: bool,
    ) -> None:
        self._submitter, self._source, self._make_item = submitter, source, make_item
        self._parameters, self._keeps_going = parameters, keeps_going
        self._control: list[Any] = []
        """A list of one item that has been answered, if any has."""
        self._search: asyncio.Task[None] | None = None

    async def score(
        self, start: int, answered: int | None
    ) -> AsyncGenerator[list[dict[str, Any]], None]:
        """Yield the results from the row `start` on. `answered` is an earlier row with an answer.

        A request is one chunk's worth of rows, so that a kill loses little. The engine still sorts
        the items of all its requests together. But a model that budgets its chunks by cost gets
        as many rows as the engine sorts at once, since that leaves half as much padding.
        """
        rows, pool = self._source.rows(), self._submitter.pool
        for number, row in enumerate(itertools.islice(rows, start)):
            if number == answered:
                self._control = _without_errors([self._item_or_error(row)])
        size, workers = pool.settings.max_batch_size, len(pool.workers) or 1
        fewest, most = _ROWS_PER_WORKER
        max_rows = workers * max(2 * size, fewest, min(most, _CHUNKS_PER_WORKER * size))
        size = max_rows // 2 if pool.settings.max_batch_cost else size
        waiting: deque[tuple[asyncio.Task[list[dict[str, Any]]], int, int]] = deque()
        held_rows = held_bytes = 0
        try:
            for batch in in_batches(rows, _size_of, size, _BYTES_PER_REQUEST):
                task = asyncio.create_task(self._results_of(batch))
                waiting.append((task, len(batch), sum(map(_size_of, batch))))
                held_rows, held_bytes = held_rows + len(batch), held_bytes + waiting[-1][2]
                while held_rows >= max_rows or held_bytes >= workers * _BYTES_PER_WORKER:
                    task, count, byte_count = waiting.popleft()
                    held_rows, held_bytes = held_rows - count, held_bytes - byte_count
                    yield await task
            while waiting:
                yield await waiting.popleft()[0]
        finally:
            for task, _, _ in waiting:
                task.cancel()
            await asyncio.gather(*(task for task, _, _ in waiting), return_exceptions=True)

    def _item_or_error(self, row: Row) -> Any:
        try:
            return self._make_item(row)
        except RequestError as error:
            return error

    async def _results_of(self, rows: list[Row]) -> list[dict[str, Any]]:
        made = list(map(self._item_or_error, rows))
        items = _without_errors(made)
        answers = iter(await self._answer(items) if items else [])
        outcomes = (each if isinstance(each, RequestError) else next(answers) for each in made)
        return list(map(_result_of, rows, outcomes))

    async def _answer(self, items: list[Any]) -> list[Any]:
        answers = await self._submit(items)
        if self._keeps_going:
            return answers
        doubtful = [at for at, answer in enumerate(answers) if _may_be_outage(answer)]
        if any(isinstance(each, UnknownModel) for each in answers):
            raise SetupError(
                "The handler uses surehand.call, and predict runs one model. Score with each "
                "model in turn, or send the rows to `surehand serve`."
            )
        if not self._control and (doubtful or self._parameters):
            self._search = self._search or asyncio.create_task(self._find_control())
            await self._search
        if not (doubtful and self._control):
            return answers
        (check,) = await self._submitter.submit(self._control, self._parameters, is_urgent=True)
        if _may_be_outage(check):
            raise _outage("The model now fails on a row that it had answered", check)
        # An outage may have just ended. A crash or a hang has been traced to its row, at a cost.
        again = [at for at in doubtful if type(answers[at]) not in (WorkerDied, DeadlineExceeded)]
        for at, answer in zip(again, await self._submit([items[at] for at in again])):
            answers[at] = answer
        return answers

    async def _submit(self, items: list[Any]) -> list[Any]:
        answers = await self._submitter.submit(items, self._parameters) if items else []
        good = (item for item, each in zip(items, answers) if not isinstance(each, RequestError))
        self._control = list(itertools.islice(good, 1)) or self._control
        return answers

    async def _find_control(self) -> None:
        """Try rows from all over the input. If none has an answer, the fault may be the run's."""
        step, sample = max(1, self._source.count // _SAMPLED_ROWS), []
        for number, row in enumerate(self._source.rows()):
            if number % step == 0:
                sample.append(row)
            if number % 1000 == 0:
                await asyncio.sleep(0)  # The other rows go on, and may find one first.
            if self._control:
                return
        items: list[Any] = []
        errors: list[RequestError] = []
        for batch in in_batches(sample, _size_of, len(sample), _BYTES_PER_REQUEST):
            items = _without_errors(list(map(self._item_or_error, batch)))
            errors += await self._submit(items)
            if self._control:
                return
        failed = list(filter(_may_be_outage, errors))
        if self._parameters and len(errors) > 1 and await self._runs_without_parameters(items):
            cause = text_of(errors[-1]).rstrip(".")
            raise SetupError(f"--parameter: the handler refuses it: {cause}. {_KEEP_GOING}")
        unavailable = sum(each.status in _UNAVAILABLE for each in failed)
        if len(failed) >= _FEWEST_FAILED or unavailable >= _FEWEST_UNAVAILABLE:
            raise _outage("The handler has answered none of the rows that were tried", failed[0])

    async def _runs_without_parameters(self, items: list[Any]) -> bool:
        try:
            return bool(_without_errors(await self._submitter.submit(items, {})))
        except SetupError:  # A parameter is required.
            return False


def _outage(problem: str, error: RequestError) -> SetupError:
    return SetupError(f"{stopped(f'{problem}: {text_of(error)}')} {_KEEP_GOING}")


def _may_be_outage(answer: Any) -> bool:
    return isinstance(answer, RequestError) and (answer.status >= 500 or answer.status == 429)


def _without_errors(values: list[Any]) -> list[Any]:
    return [each for each in values if not isinstance(each, RequestError)]


def _size_of(row: Row) -> int:
    return row.size


def _result_of(row: Row, outcome: Any) -> dict[str, Any]:
    result: dict[str, Any] = {} if row.file is None else {"file": row.file}
    if isinstance(outcome, RequestError):
        result.update(error_document(outcome), error=text_of(outcome))
    else:
        result["answer"] = outcome
    return result
