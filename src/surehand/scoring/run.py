"""`surehand predict`, from its options to the finished output."""

from __future__ import annotations

import asyncio
import os
import signal
from collections.abc import Coroutine, Mapping, Sequence
from contextlib import aclosing
from dataclasses import dataclass, field
from importlib import import_module
from pathlib import Path
from typing import IO, Any, Protocol

from surehand.core.engine.loading import ModelSpec
from surehand.core.errors import SetupError, quote, shorten
from surehand.repository.sources import ModelSource
from surehand.scoring.checkpoint import Checkpoint, Summary
from surehand.scoring.columns import find_columns
from surehand.scoring.fingerprint import Fingerprint, fingerprint_of
from surehand.scoring.inputs import FolderInput, open_input
from surehand.scoring.items import ItemMaker
from surehand.scoring.outputs import TABLE_WRITERS, TableWriter
from surehand.scoring.scorer import Scorer, check_parameters
from surehand.scoring.submitter import NO_LIMITS, Activity, Submitter
from surehand.workers.launch import in_processes
from surehand.workers.pool import WorkerPool


class Progress(Protocol):
    def note(self, text: str) -> None: ...

    def update(self, done: int, failed: int, total: int) -> None: ...


@dataclass(frozen=True)
class PredictOptions:
    input: Path
    output: Path
    columns: Sequence[str] = ()
    parameters: Mapping[str, str] = field(default_factory=dict)
    has_header: bool = True
    force: bool = False
    keeps_going: bool = False

    def check(self) -> None:
        output, suffix = self.output, self.output.suffix.lower()
        if suffix not in (".jsonl", *TABLE_WRITERS):
            raise SetupError(f"--output must end in .jsonl, .csv or .parquet, unlike {output}.")
        if output.exists() and not output.is_file():
            raise SetupError(f"{output} is not a file. Give --output one, such as scores.jsonl.")
        if output.exists() and self.input.exists() and output.samefile(self.input):
            raise SetupError(f"{output} is the input. Give --output another file.")
        folder = next(each for each in output.resolve().parents if each.exists())
        if not (folder.is_dir() and os.access(folder, os.W_OK)):
            raise SetupError(
                f"Cannot write {output}: {folder} is not a folder that you can write in."
            )
        if suffix == ".parquet":
            # A missing pyarrow should not wait for the end.
            import_module("surehand.scoring.parquet")


def _run_until_signal(work: Coroutine[Any, Any, None]) -> None:
    """A stop signal cancels the work. Raised just anywhere, it could pass for a request's error."""
    interrupt = signal.default_int_handler
    numbers = [each for each in signal.Signals if signal.getsignal(each) is interrupt]

    async def cancellable() -> None:
        task = asyncio.ensure_future(work)
        for number in numbers:
            asyncio.get_running_loop().add_signal_handler(number, task.cancel)
        await task

    try:
        asyncio.run(cancellable())
    except asyncio.CancelledError:
        raise KeyboardInterrupt from None
    finally:
        for number in numbers:
            signal.signal(number, interrupt)


class ScoringRun:
    """Making one reads the input through, so that its faults do not wait for the model."""

    def __init__(self, options: PredictOptions, progress: Progress) -> None:
        options.check()
        self._options, self._progress = options, progress
        self._input = open_input(options.input, options.columns, options.has_header)
        self._columns = find_columns(self._input, options.columns)
        if isinstance(self._input, FolderInput) and self._input.skipped:
            progress.note(
                f"Files that are not images or sounds, left out: {self._input.skipped:,}."
            )

    def run(self, model: ModelSource) -> Summary:
        options, source = self._options, self._input
        write_table = TABLE_WRITERS.get(options.output.suffix.lower())
        with Checkpoint(options.output, is_table=bool(write_table)) as checkpoint:
            fingerprint = fingerprint_of(
                model,
                source.digest(),
                [source.titles, self._columns],
                options.parameters,
                [options.input, options.output],
            )
            source.check_unchanged()
            if not options.force:
                checkpoint.resume(fingerprint)
            done = checkpoint.summary.rows
            if checkpoint.is_finished or (done and done == source.count and not write_table):
                self._progress.note(f"{options.output} is already complete.")
                return checkpoint.summary
            if done < source.count:
                _run_until_signal(self._score(model, checkpoint, fingerprint))
            checkpoint.begin(fingerprint)
            checkpoint.sync()
            if checkpoint.summary.rows != source.count:
                raise source.changed()
            if write_table:
                self._progress.note(f"Writing {options.output}...")
                checkpoint.finish_table(lambda file: self._write(write_table, file, checkpoint))
            return checkpoint.summary

    def _write(self, write_table: TableWriter, file: IO[bytes], checkpoint: Checkpoint) -> None:
        write_table(file, self._input, checkpoint.results)
        self._input.check_unchanged()

    async def _score(
        self, model: ModelSource, checkpoint: Checkpoint, fingerprint: Fingerprint
    ) -> None:
        source, summary, progress = self._input, checkpoint.summary, self._progress
        given, parameters = model.config.settings, self._options.parameters
        # There is no remote caller to keep an exception's text from.
        own = {"chunk_timeout": given.chunk_timeout, "error_details": True}
        config = model.config.with_settings({**NO_LIMITS, **own})
        spec = ModelSpec(model.handler, model.model_dir, config, device_ids=model.device_ids)
        launch, activity = in_processes(spec, model.handler.path.parent), Activity()
        progress.note(f"Loading {model.name}...")
        async with WorkerPool(model.name, launch, config.settings, activity) as pool:
            try:
                info = await pool.loaded()
                if info.fallback:
                    progress.note(f"Warning: {info.fallback}")
                submitter = Submitter(pool, activity, given.timeout)
                await check_parameters(submitter, parameters)
                maker = ItemMaker(source, self._columns, info)
                progress.note(self._plan(maker, summary.rows))
                progress.update(summary.rows, summary.failed, source.count)
                keeps_going = self._options.keeps_going
                scorer = Scorer(submitter, source, maker.item, parameters, keeps_going)
                async with aclosing(scorer.score(summary.rows, checkpoint.last_answered)) as groups:
                    async for results in groups:
                        source.check_unchanged()
                        # This comes late, so that a run that fails at once replaces nothing.
                        checkpoint.begin(fingerprint)
                        checkpoint.append(results)
                        progress.update(summary.rows, summary.failed, source.count)
            except BaseException:
                pool.abort_requests()  # The workers need not finish their chunks.
                raise

    def _plan(self, maker: ItemMaker, done: int) -> str:
        titles = [quote(self._input.titles[each.at]) for each in maker.columns]
        text = f"Scoring {shorten(', '.join(titles), 200)} in" if titles else "Scoring"
        text += f" {self._input.path}"
        return f"{text}, resuming at row {done:,}." if done else f"{text}."
