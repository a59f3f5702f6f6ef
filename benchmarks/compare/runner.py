"""Measure one model: start every server, then run the workloads on each in turn."""

from __future__ import annotations

import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Callable

from benchmarks.compare import workloads
from benchmarks.compare.cases import PASSAGES
from benchmarks.compare.checking import Checker, WrongAnswer
from benchmarks.compare.factory import ServerFactory
from benchmarks.compare.results import Row, Section
from benchmarks.compare.rows import BUILT_IN, FLOAT32_PEERS, FOR_PASSAGES, PEERS, SERVERS
from benchmarks.compare.servers import BareLoop, CannotRun, HttpServer, Workload
from benchmarks.measuring import in_turn

_BEGAN = time.monotonic()
_TIMED_STARTS = ("kserve", "surehand")  # The rows of the target for start-up.


class Runner(ExitStack):
    """A context manager that stops the servers on exit. It calls `save` after each measurement."""

    def __init__(self, factory: ServerFactory, save: Callable[[], None]) -> None:
        super().__init__()
        self._factory = factory
        self._save = save
        self._servers: dict[str, HttpServer | BareLoop] = {}
        self._stacks: dict[str, ExitStack] = {}

    def measure(
        self, section: Section, items: list[str], rows: list[str], names: Sequence[str], rounds: int
    ) -> None:
        """Fill one section. The servers stay up for the model's next kind of input."""
        self._section, self._items = section, items
        reference = self._factory.reference(items)
        self._checkers = {}
        if section.inputs == PASSAGES:
            rows = [row for row in rows if row in FOR_PASSAGES]
        for row in rows:
            section.rows[row] = Row(self._factory.arithmetic(row))
            is_lossy = self._factory.is_lossy(row)
            self._checkers[row] = Checker(section.title(row), reference, is_lossy)
        for done in range(rounds if section.has_every_workload else 1):
            for row in in_turn(self._working(), done):
                if not done or row in _TIMED_STARTS:
                    self._start(row, is_again=bool(done))
        for done in range(rounds):
            for name in names:
                workload = workloads.planned(name, items, section.load)
                for row in in_turn(self._due(name, done), done):
                    with self._noting_failure(row):
                        self._record(row, self._run(row, workload))
        for row in self._working():
            if row in SERVERS:
                self._record(row, {"after_mb": self._servers[row].tree.proportional_mb()})

    def run_scale(self) -> None:
        """Use the tuned server if there is one, since 11,000 texts take minutes in float32."""
        row = next((row for row in ("tuned", "surehand") if row in self._servers), None)
        if row:
            memory = self._servers[row].tree.resident_mb
            workload = partial(workloads.scale, texts=self._items, memory=memory)
            self._record(row, self._run(row, workload))

    def _working(self) -> list[str]:
        return [name for name, row in self._section.rows.items() if not row.failure]

    def _due(self, workload: str, done: int) -> list[str]:
        """Every row gets the first round. The others are for the rows that decide a target."""
        section, rows = self._section, self._working()
        if section.task == "no-op":
            return rows if workload == "crowd" else []
        if workload == "mixed":
            if not section.has_every_workload:
                return []
            # A peer makes the lone caller wait for the whole large request, so the fastest wins.
            first_round = (section.best(FLOAT32_PEERS, "bulk"), "surehand-torchserve")
            wanted = BUILT_IN if done else (*BUILT_IN, *first_round)
        elif done:
            wanted = (*BUILT_IN, *(section.rival(row, workload) for row in BUILT_IN))
        else:
            wanted = rows if workload == "bulk" else SERVERS
        return [row for row in rows if row in wanted]

    def _start(self, row: str, is_again: bool) -> None:
        section, items = self._section, self._items
        with self._noting_failure(row):
            figures = {}
            if is_again or row not in self._servers or self._factory.depends_on_inputs(row):
                self._stop(row)
                prepared = self._factory.prepare(row, section)
                started = time.perf_counter()
                stack = self._stacks[row] = self.enter_context(ExitStack())
                self._servers[row] = stack.enter_context(prepared)
                figures["start_s"] = time.perf_counter() - started
            # A JVM needs thousands of requests to warm up, which only the no-op answers in time.
            if section.task == "no-op":
                self._run(row, workloads.planned("crowd", items, section.load))
            else:
                self._run(row, partial(workloads.warm_up, texts=items[-(len(items) // 8 or 1) :]))
            if row in SERVERS and section.inputs != PASSAGES:
                self._record(
                    row, {**figures, "ready_mb": self._servers[row].tree.proportional_mb()}
                )

    def _stop(self, row: str) -> None:
        if self._servers.pop(row, None):
            self._stacks.pop(row).close()

    @contextmanager
    def _noting_failure(self, row: str) -> Iterator[None]:
        """A peer's failure is a result. One of surehand's own ends the run."""
        try:
            yield
        except (CannotRun, WrongAnswer) as error:
            if row not in PEERS:
                raise
            self._stop(row)
            self._section.rows[row] = Row(self._factory.arithmetic(row), failure=str(error))
            self._save()
            self._log(row, str(error))

    def _run(self, row: str, workload: Workload) -> workloads.Figures:
        figures, exchanges = self._servers[row].run(workload)
        checker, saved = self._checkers[row], self._section.rows[row]
        checker.check(exchanges)
        saved.agreement, saved.closeness = checker.agreement, checker.closeness
        saved.items_checked = checker.items_checked
        return figures

    def _record(self, row: str, figures: workloads.Figures) -> None:
        self._section.add(row, figures)
        self._save()
        self._log(row, ", ".join(f"{name} {value:.1f}" for name, value in figures.items()))

    def _log(self, row: str, text: str) -> None:
        minutes, seconds = divmod(round(time.monotonic() - _BEGAN), 60)
        print(f"{minutes:2}:{seconds:02} {self._section.heading}, {row}: {text}", file=sys.stderr)
