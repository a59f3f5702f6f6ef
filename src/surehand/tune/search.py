"""The search: first for a runtime and precision, then for chunk limits and a number of workers."""

from __future__ import annotations

import time
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from operator import attrgetter
from typing import Any

from surehand.core.devices.resources import usable_cores, usable_memory
from surehand.core.errors import SetupError
from surehand.tune.trials import Candidate, Trials

LATENCY_QUANTILE = 0.95
_CLOSE_CALLS = (1, 2.5)
_SCALES = (0.5, 2, 4)
_MIN_GAIN = 1.05  # A smaller gain may be noise.
_MIN_GAIN_BY_WORKERS = 1.1  # More workers must also be worth their memory.
# Where the sample is too small to prove agreement, a candidate may be this much slower and still
# win: by having fewer misses, or by rerunning close calls, which catches misses outside the sample.
_WORTH_OF_CERTAINTY = 1.15
_WORTH_OF_CLOSE_CALLS = 1.4
_MAX_CHUNK_SECONDS = 0.2  # A small request waits for the chunk that is running.
_SIZES_TO_TRY = 4  # In loads: one for the three chunk limits, and the rest for worker counts
_COMPILE_SECONDS = 60
_ONNX_FLOAT32 = {"runtime": "onnx", "precision": "float32"}
_NO_TIME = "the time that is left is kept for validation. Raise --time"


@dataclass(frozen=True)
class Goal:
    agreement: float
    latency: float | None = None
    fixed: Collection[str] = ()
    """The settings that the user gave with --set."""


def _risk(candidate: Candidate) -> tuple[int, bool]:
    """Its held-out misses, and whether it has a lower precision without `close_calls`."""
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
        """Return the best candidate. It is over the latency bound only if all that agree are."""
        self._try_precisions()
        best = self._best_validated()
        if best is self._trials.reference and self._had_no_time_for_onnx_float32():
            best = self._best_with_onnx_float32()
        resized = self._with_best_sizes(best)
        if resized is not best:
            self._trials.validate(resized)
        return resized if self._passes(resized) else best

    def skipped_default(self) -> bool:
        """Whether ONNX float32, which a model may get by default, was short of time or failed."""
        return self._had_no_time_for_onnx_float32() or any(
            each.problem and _ONNX_FLOAT32.items() <= each.settings.items()
            for each in self._trials.candidates
        )

    def meets_latency(self, candidate: Candidate) -> bool:
        bound = self._goal.latency
        return bound is None or candidate.latency(LATENCY_QUANTILE) <= bound

    def _try_precisions(self) -> None:
        trials = self._trials
        choices = [each for each in trials.capabilities.unsupported if self._is_allowed(*each)]
        if not choices and not self._is_allowed("eager", "float32"):
            raise SetupError(
                "This handler cannot use the runtime or precision that --set gives. Remove it."
            )
        for runtime, precision in choices:
            name = f"{runtime} {precision}"
            # A generator has no chunk limits to try, and its validations take long.
            loads, validations = (1, 1) if trials.capabilities.gives_tokens else (_SIZES_TO_TRY, 3)
            reserve = trials.seconds_to_measure * loads
            reserve += trials.seconds_to_validate(self._fastest()) * validations
            needed = trials.seconds_to_measure + (_COMPILE_SECONDS if runtime == "compile" else 0)
            is_first = len(trials.candidates) == 1
            stop = trials.deadline - (
                trials.seconds_to_validate(trials.reference) if is_first else reserve
            )
            if reason := trials.capabilities.unsupported[runtime, precision]:
                self.skipped[name] = reason
            elif time.monotonic() + needed > stop:
                self.skipped[name] = _NO_TIME
            else:
                self._try_with_close_calls({"runtime": runtime, "precision": precision}, stop)

    def _had_no_time_for_onnx_float32(self) -> bool:
        return self.skipped.get("onnx float32") == _NO_TIME

    def _best_with_onnx_float32(self) -> Candidate:
        """Try ONNX float32 in the time that was kept for chunk limits and workers.

        If those were chosen in torch, they could slow a model that then serves in ONNX Runtime.
        """
        trials = self._trials
        stop = trials.deadline - trials.seconds_to_validate(trials.reference)
        if time.monotonic() + trials.seconds_to_measure > stop:
            return trials.reference
        del self.skipped["onnx float32"]
        self._try_with_close_calls(_ONNX_FLOAT32, stop)
        return self._best_validated()

    def _is_allowed(self, runtime: str, precision: str) -> bool:
        wanted = {"runtime": runtime, "precision": precision}
        fixed = {name: self._given[name] for name in wanted if name in self._goal.fixed}
        return all(
            wanted[name] == value.replace("native", "float32") for name, value in fixed.items()
        )

    def _try_with_close_calls(self, choice: dict[str, Any], stop: float) -> None:
        trials, is_lossy = self._trials, choice["precision"] != "float32"
        is_fixed = "close_calls" in self._goal.fixed
        margins = [self._given["close_calls"] if is_fixed and is_lossy else None]
        if is_lossy and trials.capabilities.classifies and not is_fixed:
            margins += _CLOSE_CALLS
        for margin in margins:
            rivals = [each.speed for each in self._shortlist()]
            candidate = Candidate({**choice, "close_calls": margin})
            trials.measure([candidate], stop)
            has_no_misses = candidate.in_search and not candidate.in_search.misses
            is_beaten = candidate.speed * _WORTH_OF_CERTAINTY < max(rivals, default=0)
            if is_beaten or (margin and has_no_misses) or time.monotonic() > stop:
                return

    def _agrees_in_search(self, candidate: Candidate) -> bool:
        """One extra miss is allowed, since the search set is small."""
        found = candidate.in_search
        if candidate is self._trials.reference or not found:
            return candidate is self._trials.reference
        return found.misses <= (1 - self._goal.agreement) * found.count + 1

    def _shortlist(self) -> list[Candidate]:
        """The candidates that agree on the search set. --set can rule out the reference."""
        _, *others = candidates = self._trials.candidates
        allowed = candidates if self._is_allowed("eager", "float32") else others
        return list(filter(self._agrees_in_search, allowed))

    def _fastest(self) -> Candidate:
        return max(self._trials.candidates, key=lambda each: each.speed)

    def _passes(self, candidate: Candidate) -> bool:
        return bool(candidate.held_out and candidate.held_out.reaches(self._goal.agreement))

    def _best_validated(self) -> Candidate:
        """Return the fastest candidate that agrees on the held-out set."""
        trials = self._trials

        def rank(candidate: Candidate) -> tuple[bool, float]:
            lead = _MIN_GAIN if candidate is trials.reference else 1
            return self.meets_latency(candidate), candidate.score * lead

        best: Candidate | None = None
        for candidate in sorted(self._shortlist(), key=rank, reverse=True):
            if candidate is trials.reference:
                break
            if best and not self._is_worth_validating(candidate, best):
                continue
            if not (candidate.held_out or candidate.problem):
                trials.validate(candidate)
            if self._passes(candidate) and (not best or _risk(candidate) < _risk(best)):
                best = candidate
            if best and best.held_out and best.held_out.least >= self._goal.agreement:
                break
        return best or trials.reference

    def _is_worth_validating(self, candidate: Candidate, best: Candidate) -> bool:
        """`best` is faster and passed, but the sample is too small to be sure of it."""
        misses, is_unguarded = _risk(best)
        if is_unguarded and candidate.settings.get("close_calls"):
            worth = _WORTH_OF_CLOSE_CALLS
        else:
            worth = _WORTH_OF_CERTAINTY if misses else 0
        ours = self.meets_latency(candidate), candidate.score * worth
        return ours >= (self.meets_latency(best), best.score)

    def _with_best_sizes(self, best: Candidate) -> Candidate:
        trials = self._trials
        stop = trials.deadline - trials.seconds_to_validate(best)
        # Chunk limits do not affect a single item, but more workers leave it fewer threads. So
        # the first are compared by speed, and the second by score.
        for variants, worth, gain in (
            (self._chunk_limits, attrgetter("speed"), _MIN_GAIN),
            (self._worker_layouts, attrgetter("score"), _MIN_GAIN_BY_WORKERS),
        ):
            start = best
            for changes in variants(start):
                if not changes:
                    continue
                if time.monotonic() + trials.seconds_to_measure > stop:
                    self.skipped[f"other {' and '.join(changes[0])}"] = _NO_TIME
                    continue
                group = [Candidate({**start.settings, **change}) for change in changes]
                trials.measure(group, stop)
                for each in filter(self._agrees_in_search, group):
                    needed = max(worth(best), worth(start) * gain)
                    if (self.meets_latency(each), worth(each)) > (self.meets_latency(best), needed):
                        best = each
        return best

    def _chunk_limits(self, start: Candidate) -> Iterator[list[dict[str, Any]]]:
        capabilities = self._trials.capabilities
        if capabilities.gives_tokens:  # Its batches are limited by memory, and steps stay short.
            return
        own = {"max_batch_size": capabilities.settings.max_batch_size}
        if capabilities.has_cost and capabilities.settings.max_batch_cost:
            own["max_batch_cost"] = round(capabilities.settings.max_batch_cost)
        free = {name: value for name, value in own.items() if name not in self._goal.fixed}
        longest = min(_MAX_CHUNK_SECONDS, self._goal.latency or _MAX_CHUNK_SECONDS)
        yield [
            {name: max(1, round(value * scale)) for name, value in free.items()}
            for scale in _SCALES
            if free and (scale < 1 or start.chunk_seconds * scale <= longest)
        ]

    def _worker_layouts(self, start: Candidate) -> Iterator[list[dict[str, Any]]]:
        capabilities, cores = self._trials.capabilities, usable_cores()
        if capabilities.device != "cpu" or {"workers", "threads"} & set(self._goal.fixed):
            return
        workers = capabilities.settings.workers or 1
        tried = {(workers, capabilities.settings.threads or max(1, cores // workers))}
        # Twice the reference's memory for each, as a runtime may hold a copy of the weights.
        most = min(cores, max(1, usable_memory() // (2 * capabilities.peak_bytes)))
        counts = sorted({1, min(2, most), max(1, most // 2), most}, reverse=True)
        for layout in [*((count, cores // count) for count in counts), (1, max(1, cores // 2))]:
            if layout not in tried:
                tried.add(layout)
                yield [dict(zip(("workers", "threads"), layout))]
