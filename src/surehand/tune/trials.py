"""Measuring one candidate against float32's answers, within what is left of the time."""

from __future__ import annotations

import math
import random
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from surehand.core.errors import SetupError
from surehand.tune.agreement import Agreement
from surehand.tune.crew import Crew, Launcher, OutOfTime
from surehand.tune.samples import Sample
from surehand.tune.worker import Failed, Loaded

BUDGET_NAMES = ("max_batch_size", "max_batch_cost")
# Shares of the whole time: for float32 to answer the search's items, and the held-out ones.
_SEARCH_SHARE, _HELD_OUT_SHARE = 1 / 60, 1 / 7
_WARM_UP_ITEMS, _LONE_ITEMS, _MOST_REPEATS = 16, 20, 10


@dataclass(eq=False)
class Candidate:
    settings: dict[str, Any]
    """Where it differs from the person's config."""
    speed: float = 0
    """Items a second, in one large request."""
    chunk_seconds: float = 0
    latencies: list[float] = field(default_factory=list)
    """Of single items, sorted."""
    in_search: Agreement | None = None
    held_out: Agreement | None = None
    problem: str | None = None
    load_seconds: float = 0

    def latency(self, quantile: float) -> float:
        return self.latencies[math.ceil(quantile * len(self.latencies)) - 1]

    @property
    def merit(self) -> float:
        """Items a second, in a geometric mean where bulk counts twice as much as a lone item."""
        return float(self.speed ** (2 / 3) / self.latency(0.5) ** (1 / 3))

    @property
    def budget(self) -> dict[str, Any]:
        return {name: self.settings[name] for name in BUDGET_NAMES if name in self.settings}


class Trials:
    """Making one runs the reference: the person's config, eagerly and in float32."""

    def __init__(
        self,
        launcher: Launcher,
        samples: list[Sample],
        seconds: float,
        announce: Callable[[Candidate, str], None],
    ) -> None:
        self.deadline = time.monotonic() + seconds
        self.candidates: list[Candidate] = []
        self._launcher, self._seconds, self._announce = launcher, seconds, announce
        shuffled = random.Random(0).sample(samples, len(samples))
        # A handler that does not use `accelerate` takes no precision but its own.
        for precision in ("float32", "native"):
            self.reference = Candidate(
                {"runtime": "eager", "precision": precision, "close_calls": None}
            )
            try:
                self._run_reference(shuffled)
                break
            except OutOfTime:
                raise SetupError("The time ran out on the reference. Raise --time.") from None
            except Failed as error:
                if precision == "native" or "cannot use runtime" not in str(error):
                    raise SetupError(f"The reference run failed: {error}") from None
        self.candidates.append(self.reference)

    def _run_reference(self, samples: list[Sample]) -> None:
        self._announce(self.reference, "Answering")
        with self._launcher.crew(self.reference.settings, self.deadline) as crew:
            started = time.monotonic()  # The slow imports are done, and no later load repeats them.
            self.loaded: Loaded = crew.loaded()
            self.load_seconds = time.monotonic() - started
            first = samples[: min(_WARM_UP_ITEMS, max(1, len(samples) // 4))]
            affordable = self._seconds * len(first) / crew.together(first, {}).seconds
            size = max(len(first), min(len(samples) // 4, int(affordable * _SEARCH_SHARE)))
            self._search = samples[:size]
            started = time.monotonic()
            self._expected = self._time(self.reference, crew)
            self._timing_seconds = time.monotonic() - started
            affordable = self._seconds * self.reference.speed
            self._held_out = samples[size:][: max(1, int(affordable * _HELD_OUT_SHARE))]
            self._expected_held_out = crew.together(self._held_out, {}).answers
        self.unread = len(samples) - size - len(self._held_out)

    def measure(self, alike: list[Candidate], deadline: float) -> None:
        """These differ only in their chunk budget, so they share their processes."""
        self.candidates += alike
        self._announce(alike[0], "Trying")
        started = time.monotonic()
        with self._noting_failure(alike), self._launcher.crew(alike[0].settings, deadline) as crew:
            crew.loaded()
            loaded = time.monotonic()
            crew.together(self._search[: _WARM_UP_ITEMS * len(crew.connections)], {})
            for candidate in alike:
                self._announce(candidate, "Trying")
                candidate.load_seconds = loaded - started
                candidate.in_search = Agreement.between(self._expected, self._time(candidate, crew))

    def judge(self, candidate: Candidate) -> None:
        self._announce(candidate, "Judging")
        try:
            with self._launcher.crew(candidate.settings, self.deadline) as crew:
                crew.loaded()
                answers = crew.together(self._held_out, {}).answers
            candidate.held_out = Agreement.between(self._expected_held_out, answers)
        except Failed as error:
            candidate.problem = str(error)

    def seconds_to_judge(self, candidate: Candidate) -> float:
        loading = max(self.load_seconds, candidate.load_seconds)
        return loading + 1.3 * len(self._held_out) / candidate.speed

    @property
    def seconds_to_measure(self) -> float:
        """A quicker candidate takes no less, since it is repeated more often."""
        return self.load_seconds + self._timing_seconds

    @contextmanager
    def _noting_failure(self, candidates: list[Candidate]) -> Iterator[None]:
        try:
            yield
        except Failed as error:
            for candidate in candidates:
                candidate.problem = None if candidate.in_search else str(error)

    def _time(self, candidate: Candidate, crew: Crew) -> list[Any]:
        """Returns its answers. It is repeated, since a cold start and noise only slow a run."""
        replies = [crew.together(self._search, candidate.budget)]
        enough = self._seconds * _SEARCH_SHARE * 1.2
        while len(replies) < _MOST_REPEATS and sum(each.seconds for each in replies) < enough:
            replies.append(crew.together(self._search, candidate.budget))
        best = min(replies, key=lambda reply: reply.seconds)
        candidate.speed = len(self._search) / best.seconds
        candidate.chunk_seconds = best.seconds / best.steps
        candidate.latencies = sorted(crew.alone(self._search[:_LONE_ITEMS]))
        return best.answers
