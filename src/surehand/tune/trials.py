"""Measuring one candidate against float32's answers, within what is left of the time."""

from __future__ import annotations

import math
import random
import time
from collections.abc import Callable, Container, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from surehand.core.acceleration.plan import HALF_PRECISIONS
from surehand.core.errors import SetupError
from surehand.evaluation.agreement import Agreement
from surehand.evaluation.samples import Sample
from surehand.tune.generated import to_judge
from surehand.tune.pools import CandidateFailed, CandidatePool, OutOfTime, PoolLauncher

_CHUNK_LIMITS = ("max_batch_size", "max_batch_cost")
# The shares of --time in which float32 must answer the search set and the held-out set. They
# decide how many samples each set gets.
_SEARCH_SHARE, _HELD_OUT_SHARE = 1 / 60, 1 / 7
_WARM_UP_ITEMS, _SINGLE_ITEMS, _MAX_REPEATS = 16, 20, 10
_SINGLE_TEXTS = 4  # A generator takes many steps for each.


@dataclass(eq=False)
class Candidate:
    settings: dict[str, Any]
    """The settings in which it differs from the user's config."""
    speed: float = 0
    """Items a second, in one large request."""
    chunk_seconds: float = 0
    latencies: list[float] = field(default_factory=list)
    """The seconds that single items took, sorted."""
    in_search: Agreement | None = None
    held_out: Agreement | None = None
    problem: str | None = None
    load_seconds: float = 0

    def latency(self, quantile: float) -> float:
        return self.latencies[math.ceil(quantile * len(self.latencies)) - 1]

    @property
    def score(self) -> float:
        """A geometric mean of bulk speed and single-item speed, in which bulk counts double."""
        return float(self.speed ** (2 / 3) / self.latency(0.5) ** (1 / 3))

    @property
    def chunk_limits(self) -> dict[str, Any]:
        return {name: self.settings[name] for name in _CHUNK_LIMITS if name in self.settings}


class Trials:
    """The constructor runs the reference, which is the user's config in eager float32."""

    def __init__(
        self,
        launcher: PoolLauncher,
        samples: list[Sample],
        seconds: float,
        show: Callable[[Candidate, str], None],
    ) -> None:
        self.deadline = time.monotonic() + seconds
        self.candidates: list[Candidate] = []
        self._launcher, self._seconds, self._show = launcher, seconds, show
        shuffled = random.Random(0).sample(samples, len(samples))
        # A handler that does not use `accelerate` is compared with its own precision. In float32,
        # a generator that was saved in bfloat16 would be slower, and might not even fit.
        for precision in ("float32", "native"):
            self.reference = Candidate(
                {"runtime": "eager", "precision": precision, "close_calls": None}
            )
            try:
                if self._run_reference(shuffled):
                    break
            except OutOfTime:
                raise SetupError("The time ran out on the reference. Raise --time.") from None
            except CandidateFailed as error:
                if precision == "native":
                    raise SetupError(f"The reference run failed: {error}") from None
        self.candidates.append(self.reference)

    def _run_reference(self, samples: list[Sample]) -> bool:
        """Return False, having measured nothing, if the reference should be native instead."""
        self._show(self.reference, "Answering")
        with self._launcher.pool(self.reference.settings, self.deadline) as pool:
            started = time.monotonic()  # The slow imports are done, and no later load repeats them.
            self.capabilities = pool.load()
            if (
                self.reference.settings["precision"] != "native"
                and not self.capabilities.accelerates
            ):
                lacks = self.capabilities.unsupported.get
                if not all(lacks(("eager", each)) for each in HALF_PRECISIONS):
                    return False
                # With no half precision to compute in, native would load the same model.
                self.reference.settings["precision"] = "native"
            self.load_seconds = time.monotonic() - started
            first = samples[: min(_WARM_UP_ITEMS, max(1, len(samples) // 4))]
            affordable = self._seconds * len(first) / pool.run_batch(first).seconds
            size = max(len(first), min(len(samples) // 4, int(affordable * _SEARCH_SHARE)))
            self._search = samples[:size]
            started = time.monotonic()
            self._expected = self._time(self.reference, pool)
            self._timing_seconds = time.monotonic() - started
            affordable = self._seconds * self.reference.speed
            if self.capabilities.gives_tokens:
                affordable /= 2  # Half of them will be sent alone, which takes longer.
            self._held_out = samples[size:][: max(1, int(affordable * _HELD_OUT_SHARE))]
            self._expected_held_out = pool.run_batch(self._held_out).answers
        self.unread = len(samples) - size - len(self._held_out)
        return True

    def measure(self, group: list[Candidate], deadline: float) -> None:
        """The candidates of a group differ only in their chunk limits, so they share one pool."""
        self.candidates += group
        self._show(group[0], "Trying")
        started = time.monotonic()
        answers: dict[Candidate, list[Any]] = {}
        with (
            self._recording_failure(group, answers),
            self._launcher.pool(group[0].settings, deadline) as pool,
        ):
            pool.load()
            loaded = time.monotonic()
            pool.run_batch(self._search[: _WARM_UP_ITEMS * pool.size])
            for candidate in group:
                self._show(candidate, "Trying")
                candidate.load_seconds = loaded - started
                answers[candidate] = self._time(candidate, pool)
        for candidate, got in answers.items():
            with self._recording_failure([candidate]):
                candidate.in_search = self._agreement(self._expected, got)

    def validate(self, candidate: Candidate) -> None:
        self._show(candidate, "Validating")
        with self._recording_failure([candidate]):
            with self._launcher.pool(candidate.settings, self.deadline) as pool:
                pool.load()
                alone = self._held_out[: self._validated_alone]
                answers = [run.answers[0] for run in pool.run_singly(alone)]
                answers += pool.run_batch(self._held_out[len(alone) :]).answers
            candidate.held_out = self._agreement(self._expected_held_out, answers)

    @property
    def _validated_alone(self) -> int:
        """A generator may run a sequence that is alone in another runtime than a batch."""
        return len(self._held_out) // 2 if self.capabilities.gives_tokens else 0

    def _agreement(self, expected: list[Any], got: list[Any]) -> Agreement:
        """Call this while no pool is open, since it may load the reference again."""
        if not self.capabilities.gives_tokens:
            return Agreement.between(expected, got)
        items, misses = to_judge(expected, got), 0
        if items:
            settings = {**self.reference.settings, "workers": 1}
            with self._launcher.pool(settings, self.deadline, judges=True) as pool:
                pool.load()
                misses = sum(pool.run_batch([Sample(0, item) for item in items]).answers)
        return Agreement(misses, sum(len(answer["new"]) for answer in got), "tokens")

    def seconds_to_validate(self, candidate: Candidate) -> float:
        loading = max(self.load_seconds, candidate.load_seconds)
        seconds = loading + 1.3 * len(self._held_out) / candidate.speed
        if self.capabilities.gives_tokens:
            seconds += self.load_seconds + self._validated_alone * candidate.latency(0.5)
        return seconds

    @property
    def seconds_to_measure(self) -> float:
        """A faster candidate takes just as long to measure, since it is repeated more often."""
        return self.load_seconds + self._timing_seconds

    @contextmanager
    def _recording_failure(
        self, candidates: list[Candidate], finished: Container[Candidate] = ()
    ) -> Iterator[None]:
        try:
            yield
        except CandidateFailed as error:
            for candidate in candidates:
                candidate.problem = None if candidate in finished else str(error)

    def _time(self, candidate: Candidate, pool: CandidatePool) -> list[Any]:
        """Keep the fastest of several runs, since noise only slows one. Return its answers."""
        runs = [pool.run_batch(self._search, candidate.chunk_limits)]
        enough = self._seconds * _SEARCH_SHARE * 1.2
        while len(runs) < _MAX_REPEATS and sum(each.seconds for each in runs) < enough:
            runs.append(pool.run_batch(self._search, candidate.chunk_limits))
        best = min(runs, key=lambda run: run.seconds)
        candidate.speed = len(self._search) / best.seconds
        candidate.chunk_seconds = best.chunk_seconds
        gives_tokens = self.capabilities.gives_tokens
        alone = pool.run_singly(self._search[: _SINGLE_TEXTS if gives_tokens else _SINGLE_ITEMS])
        candidate.latencies = sorted(run.seconds for run in alone)
        return best.answers + [run.answers[0] for run in alone if gives_tokens]
