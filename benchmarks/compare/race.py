"""One model's run: start every contender, then measure them in turns."""

from __future__ import annotations

import sys
import time
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from typing import Callable

from benchmarks.compare import workloads
from benchmarks.compare.checking import Checker
from benchmarks.compare.contenders import BareLoop, HttpServer, Workload
from benchmarks.compare.lineup import Lineup
from benchmarks.compare.results import Row
from benchmarks.compare.rows import PEERS, SERVERS, rounds_for

_BEGAN = time.monotonic()


class Race(ExitStack):
    """Leaving it ends the servers. `save` is called after every measurement."""

    def __init__(self, lineup: Lineup, seconds: float, save: Callable[[], None]) -> None:
        super().__init__()
        self._lineup = lineup
        self._section = lineup.section
        self._seconds = seconds
        self._save = save
        self._contenders: dict[str, HttpServer | BareLoop] = {}
        self._checkers: dict[str, Checker] = {}

    def start(self, row: str) -> None:
        lineup, section = self._lineup, self._section
        section.rows[row] = Row(lineup.arithmetic(row))
        self._checkers[row] = Checker(section.title(row), lineup.reference, lineup.is_lossy(row))
        prepared = lineup.prepare(row)
        started = time.perf_counter()
        self._contenders[row] = self.enter_context(prepared)
        seconds = time.perf_counter() - started
        # Only thousands of requests warm up a JVM, and only the no-op can afford them.
        warm_up = workloads.crowd if section.task == "no-op" else workloads.warm_up
        self._run(row, partial(warm_up, texts=lineup.texts, seconds=self._seconds))
        if row in SERVERS:
            self._record(row, {"start_s": seconds, "ready_mb": self._memory(row)})

    def run_rounds(self, names: Sequence[str], rounds: int) -> None:
        rows, texts, section = list(self._contenders), self._lineup.texts, self._section
        for done in range(rounds):
            # Each round begins at another text and runs the other way, which evens out drift.
            first = done * len(texts) // rounds
            turned = texts[first:] + texts[:first]
            for name in names:
                workload = partial(workloads.BY_NAME[name], texts=turned, seconds=self._seconds)
                leader = section.best(PEERS, name)
                for row in reversed(rows) if done % 2 else rows:
                    if done < rounds_for(section.task, row, name, rounds, leader):
                        self._record(row, self._run(row, workload))
        for row in rows:
            if row in SERVERS:
                self._record(row, {"after_mb": self._memory(row)})

    def run_scale(self) -> None:
        """On the tuned row if there is one, since 11,000 texts take minutes in float32."""
        row = next((row for row in ("tuned", "surehand") if row in self._contenders), None)
        if row:
            memory = self._contenders[row].tree.resident_mb
            workload = partial(workloads.scale, texts=self._lineup.texts, memory=memory)
            self._record(row, self._run(row, workload))

    def _memory(self, row: str) -> float:
        return self._contenders[row].tree.proportional_mb()

    def _run(self, row: str, workload: Workload) -> workloads.Figures:
        figures, exchanges = self._contenders[row].run(workload)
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
