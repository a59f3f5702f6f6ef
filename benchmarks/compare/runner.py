"""Measure one model: start every server, then run the workloads on each in turn."""

from __future__ import annotations

import sys
import time
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from typing import Callable

from benchmarks.compare import workloads
from benchmarks.compare.checking import Checker
from benchmarks.compare.factory import ServerFactory
from benchmarks.compare.results import PEERS, SERVERS, Row, rounds_for
from benchmarks.compare.servers import BareLoop, HttpServer, Workload

_BEGAN = time.monotonic()


class Runner(ExitStack):
    """A context manager that stops the servers on exit. It calls `save` after each measurement."""

    def __init__(self, factory: ServerFactory, seconds: float, save: Callable[[], None]) -> None:
        super().__init__()
        self._factory = factory
        self._section = factory.section
        self._seconds = seconds
        self._save = save
        self._servers: dict[str, HttpServer | BareLoop] = {}
        self._checkers: dict[str, Checker] = {}

    def start(self, row: str) -> None:
        factory, section = self._factory, self._section
        section.rows[row] = Row(factory.arithmetic(row))
        self._checkers[row] = Checker(section.title(row), factory.reference, factory.is_lossy(row))
        prepared = factory.prepare(row)
        started = time.perf_counter()
        self._servers[row] = self.enter_context(prepared)
        seconds = time.perf_counter() - started
        # A JVM needs thousands of requests to warm up, which only the no-op model answers in time.
        warm_up = workloads.crowd if section.task == "no-op" else workloads.warm_up
        self._run(row, partial(warm_up, texts=factory.texts, seconds=self._seconds))
        if row in SERVERS:
            self._record(row, {"start_s": seconds, "ready_mb": self._memory(row)})

    def run_rounds(self, names: Sequence[str], rounds: int) -> None:
        rows, texts, section = list(self._servers), self._factory.texts, self._section
        for done in range(rounds):
            # Each round begins at another text and runs the other way, which evens out drift.
            first = done * len(texts) // rounds
            rotated = texts[first:] + texts[:first]
            for name in names:
                workload = partial(workloads.BY_NAME[name], texts=rotated, seconds=self._seconds)
                best_peer = section.best(PEERS, name)
                for row in reversed(rows) if done % 2 else rows:
                    if done < rounds_for(section.task, row, name, rounds, best_peer):
                        self._record(row, self._run(row, workload))
        for row in rows:
            if row in SERVERS:
                self._record(row, {"after_mb": self._memory(row)})

    def run_scale(self) -> None:
        """Use the tuned server if there is one, since 11,000 texts take minutes in float32."""
        row = next((row for row in ("tuned", "surehand") if row in self._servers), None)
        if row:
            memory = self._servers[row].tree.resident_mb
            workload = partial(workloads.scale, texts=self._factory.texts, memory=memory)
            self._record(row, self._run(row, workload))

    def _memory(self, row: str) -> float:
        return self._servers[row].tree.proportional_mb()

    def _run(self, row: str, workload: Workload) -> workloads.Figures:
        figures, exchanges = self._servers[row].run(workload)
        checker, saved = self._checkers[row], self._section.rows[row]
        checker.check(exchanges)
        saved.agreement, saved.texts_checked = checker.agreement, checker.texts_checked
        return figures

    def _record(self, row: str, figures: workloads.Figures) -> None:
        self._section.add(row, figures)
        self._save()
        minutes, seconds = divmod(round(time.monotonic() - _BEGAN), 60)
        shown = ", ".join(f"{name} {value:.1f}" for name, value in figures.items())
        print(f"{minutes:2}:{seconds:02} {self._section.task}, {row}: {shown}", file=sys.stderr)
