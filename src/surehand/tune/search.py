"""Which candidates to try, and which to keep: first the arithmetic, then chunks and processes."""

from __future__ import annotations

import time
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from operator import attrgetter
from typing import Any

from surehand.core.devices.capacity import usable_cores, usable_memory
from surehand.core.errors import SetupError
from surehand.tune.trials import Candidate, Trials

LATENCY_QUANTILE = 0.95
_CLOSE_CALLS = (1, 2.5)
_SCALES = (0.5, 2, 4)
_LEAST_GAIN = 1.05  # Less is noise.
_LEAST_GAIN_BY_WORKERS = 1.1  # They cost memory.
_WORTH_OF_CERTAINTY = 1.15  # The speed to give up for fewer misses, where the sample cannot tell
_WORTH_OF_CLOSE_CALLS = 1.4  # They catch the misses that a small sample does not hold.
_LONGEST_CHUNK_SECONDS = 0.2  # A small request waits for the chunk that is running.
_SHAPES_TO_TRY = 4  # Three budgets, which share a load, and two counts of workers and threads
_COMPILE_SECONDS = 60
_NO_TIME = "the time that is left is kept for judging. Raise --time"


@dataclass(frozen=True)
class Goal:
    agreement: float
    latency: float | None = None
    fixed: Collection[str] = ()
    """The settings that the person gave with --set."""


def _doubt(candidate: Candidate) -> tuple[int, bool]:
    """Its held-out misses, and whether it rounds with nothing to catch the close calls."""
    assert candidate.held_out
    settings = candidate.settings
    is_unguarded = settings["precision"] != "float32" and not settings.get("close_calls")
    return candidate.held_out.misses, is_unguarded


class Search:
    def __init__(self, trials: Trials, goal: Goal, given: dict[str, Any]) -> None:
        self._trials, self._goal, self._given = trials, goal, given
        self.skipped: dict[str, str] = {}
        """Why each candidate was not tried."""

    def run(self) -> Candidate:
        """The best candidate. It is over the latency bound only if all that agree are."""
        self._try_arithmetic()
        best = self._judged()
        shaped = self._shaped(best)
        if shaped is not best:
            self._trials.judge(shaped)
        return shaped if self._passes(shaped) else best

    def is_quick(self, candidate: Candidate) -> bool:
        bound = self._goal.latency
        return bound is None or candidate.latency(LATENCY_QUANTILE) <= bound

    def _try_arithmetic(self) -> None:
        trials = self._trials
        choices = [each for each in trials.loaded.obstacles if self._is_allowed(*each)]
        if not choices and not self._is_allowed("eager", "float32"):
            raise SetupError(
                "This handler cannot use the runtime or precision that --set gives. Remove it."
            )
        for runtime, precision in choices:
            name = f"{runtime} {precision}"
            reserve = trials.seconds_to_measure * _SHAPES_TO_TRY
            reserve += trials.seconds_to_judge(self._fastest()) * 3
            needed = trials.seconds_to_measure + (_COMPILE_SECONDS if runtime == "compile" else 0)
            is_first = len(trials.candidates) == 1
            stop = trials.deadline - (
                trials.seconds_to_judge(trials.reference) if is_first else reserve
            )
            if obstacle := trials.loaded.obstacles[runtime, precision]:
                self.skipped[name] = obstacle
            elif time.monotonic() + needed > stop:
                self.skipped[name] = _NO_TIME
            else:
                self._try_with_close_calls({"runtime": runtime, "precision": precision}, stop)

    def _is_allowed(self, runtime: str, precision: str) -> bool:
        wanted = {"runtime": runtime, "precision": precision}
        fixed = {name: self._given[name] for name in wanted if name in self._goal.fixed}
        return all(
            wanted[name] == value.replace("native", "float32") for name, value in fixed.items()
        )

    def _try_with_close_calls(self, arithmetic: dict[str, Any], stop: float) -> None:
        trials, is_lossy = self._trials, arithmetic["precision"] != "float32"
        is_fixed = "close_calls" in self._goal.fixed
        margins = [self._given["close_calls"] if is_fixed and is_lossy else None]
        if is_lossy and trials.loaded.classifies and not is_fixed:
            margins += _CLOSE_CALLS
        for margin in margins:
            rivals = [each.speed for each in self._hopefuls()]
            candidate = Candidate({**arithmetic, "close_calls": margin})
            trials.measure([candidate], stop)
            has_no_misses = candidate.in_search and not candidate.in_search.misses
            is_beaten = candidate.speed * _WORTH_OF_CERTAINTY < max(rivals, default=0)
            if is_beaten or (margin and has_no_misses) or time.monotonic() > stop:
                return

    def _agrees_in_search(self, candidate: Candidate) -> bool:
        """One miss more is let through, since the search's sample is small."""
        found = candidate.in_search
        if candidate is self._trials.reference or not found:
            return candidate is self._trials.reference
        return found.misses <= (1 - self._goal.agreement) * found.count + 1

    def _hopefuls(self) -> list[Candidate]:
        """The reference is among them unless --set rules it out."""
        _, *others = candidates = self._trials.candidates
        allowed = candidates if self._is_allowed("eager", "float32") else others
        return list(filter(self._agrees_in_search, allowed))

    def _fastest(self) -> Candidate:
        return max(self._trials.candidates, key=lambda each: each.speed)

    def _passes(self, candidate: Candidate) -> bool:
        return bool(candidate.held_out and candidate.held_out.reaches(self._goal.agreement))

    def _judged(self) -> Candidate:
        """The fastest that agrees on the held-out items."""
        trials = self._trials

        def merit(candidate: Candidate) -> tuple[bool, float]:
            lead = _LEAST_GAIN if candidate is trials.reference else 1
            return self.is_quick(candidate), candidate.merit * lead

        best: Candidate | None = None
        for candidate in sorted(self._hopefuls(), key=merit, reverse=True):
            if candidate is trials.reference:
                break
            if best and not self._is_worth_judging(candidate, best):
                continue
            trials.judge(candidate)
            if self._passes(candidate) and (not best or _doubt(candidate) < _doubt(best)):
                best = candidate
            if best and best.held_out and best.held_out.least >= self._goal.agreement:
                break
        return best or trials.reference

    def _is_worth_judging(self, candidate: Candidate, best: Candidate) -> bool:
        """`best` is faster and passed, but the sample is too small to be sure of it."""
        misses, is_unguarded = _doubt(best)
        if is_unguarded and candidate.settings.get("close_calls"):
            worth = _WORTH_OF_CLOSE_CALLS
        else:
            worth = _WORTH_OF_CERTAINTY if misses else 0
        ours = self.is_quick(candidate), candidate.merit * worth
        return ours >= (self.is_quick(best), best.merit)

    def _shaped(self, best: Candidate) -> Candidate:
        trials = self._trials
        stop = trials.deadline - trials.seconds_to_judge(best)
        # A lone item is the same in any chunk budget, but has fewer threads among more workers.
        for variants, worth, gain in (
            (self._budgets, attrgetter("speed"), _LEAST_GAIN),
            (self._crews, attrgetter("merit"), _LEAST_GAIN_BY_WORKERS),
        ):
            start = best
            for changes in variants(start):
                if not changes:
                    continue
                if time.monotonic() + trials.seconds_to_measure > stop:
                    self.skipped[f"other {' and '.join(changes[0])}"] = _NO_TIME
                    continue
                alike = [Candidate({**start.settings, **change}) for change in changes]
                trials.measure(alike, stop)
                for each in filter(self._agrees_in_search, alike):
                    needed = max(worth(best), worth(start) * gain)
                    if (self.is_quick(each), worth(each)) > (self.is_quick(best), needed):
                        best = each
        return best

    def _budgets(self, start: Candidate) -> Iterator[list[dict[str, Any]]]:
        loaded = self._trials.loaded
        own = {"max_batch_size": loaded.settings.max_batch_size}
        if loaded.has_cost and loaded.settings.max_batch_cost:
            own["max_batch_cost"] = round(loaded.settings.max_batch_cost)
        free = {name: value for name, value in own.items() if name not in self._goal.fixed}
        longest = min(_LONGEST_CHUNK_SECONDS, self._goal.latency or _LONGEST_CHUNK_SECONDS)
        yield [
            {name: max(1, round(value * scale)) for name, value in free.items()}
            for scale in _SCALES
            if free and (scale < 1 or start.chunk_seconds * scale <= longest)
        ]

    def _crews(self, start: Candidate) -> Iterator[list[dict[str, Any]]]:
        loaded, cores = self._trials.loaded, usable_cores()
        if loaded.device != "cpu" or {"workers", "threads"} & set(self._goal.fixed):
            return
        workers = loaded.settings.workers or 1
        tried = {(workers, loaded.settings.threads or max(1, cores // workers))}
        # Twice the reference's memory for each, as a runtime may hold a copy of the weights.
        most = min(cores, max(1, usable_memory() // (2 * loaded.peak_bytes)))
        counts = sorted({1, min(2, most), max(1, most // 2), most}, reverse=True)
        for shape in [*((count, cores // count) for count in counts), (1, max(1, cores // 2))]:
            if shape not in tried:
                tried.add(shape)
                yield [dict(zip(("workers", "threads"), shape))]
