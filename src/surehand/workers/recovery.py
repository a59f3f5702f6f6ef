"""The recovery policy: what to run again after a worker dies, and how to keep the next one alive.

A death has one of three causes, and running the items again tells them apart:

- **An input.** Each item that was inside the handler is quarantined, so it runs again by itself.
  If it kills a worker alone, and then a new worker that has run nothing else, it fails its request
  and is refused from then on. Halving the chunk instead would cost a reload at every level.
- **The chunk's size.** If the worker had never finished so large a chunk, chunks are made smaller,
  unless one of its items turns out to kill a worker alone.
- **Neither**, as with a leak or a worker that failed its health check. The work only runs again.

An item that has sent a piece of a stream never runs again. It fails, whatever the cause.
A death during an audit is no request's fault. The work runs again, and the audit pauses.
"""

from __future__ import annotations

import pickle
import signal
import time
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

from surehand.core.engine.audit import PAUSE_AFTER_DEATH_SECONDS
from surehand.core.engine.scheduler import ChunkSize
from surehand.core.engine.watchdog import BROKEN_CUDA_EXIT_CODE, HANG_SIGNAL, UNHEALTHY_EXIT_CODE
from surehand.core.errors import DeadlineExceeded, RequestError, WorkerDied
from surehand.core.logs import logger
from surehand.core.telemetry import ID_HEADER, Measure, Metric
from surehand.workers.ipc import HandlerCall
from surehand.workers.request import InflightRequest, Shard

REMEMBER_SECONDS = 600
"""For how long an input is refused, or chunks are limited. The cause may pass, so both expire."""
_MAX_REMEMBERED_INPUTS = 10_000
# How many workers must die on an item before its request fails. A kill may come from outside.
_MAX_ATTEMPTS = {"killed": 3}
_DEFAULT_MAX_ATTEMPTS = 2
# An item that waits in an async hook may never be a worker's first work, so it has this limit.
_MAX_ATTEMPTS_AFTER_OTHER_WORK = 4
_MAX_ATTEMPTS_OUTSIDE_THE_HANDLER = 4
_TIMEOUTS = ("hang", "stall")
_EXTERNAL_SIGNALS = (signal.SIGKILL, signal.SIGTERM, signal.SIGINT, signal.SIGHUP)
_MAX_LOGGED_ITEMS = 64
_HEADERS_OF_ONE_REQUEST = ID_HEADER, "traceparent", "tracestate", "content-length", "content-type"

_Key = TypeVar("_Key")


class ExitReason(NamedTuple):
    cause: str
    """The label in the restarts metric."""
    description: str
    """It completes a sentence that starts with "the worker"."""


STALL = ExitReason("stall", "did nothing for longer than chunk_timeout")
_REASONS = {
    None: ExitReason("crash", "closed its connection"),
    -HANG_SIGNAL: ExitReason("hang", "ran past chunk_timeout"),
    -signal.SIGKILL: ExitReason("killed", "was killed (most often for want of memory)"),
    BROKEN_CUDA_EXIT_CODE: ExitReason("cuda", "lost its CUDA context"),
    UNHEALTHY_EXIT_CODE: ExitReason("broken", "failed on an input that it had answered before"),
}


def exit_reason_of(code: int | None) -> ExitReason:
    if code is None or code in _REASONS:
        return _REASONS[code]
    if code < 0:
        cause = "killed" if -code in _EXTERNAL_SIGNALS else "crash"
        return ExitReason(cause, f"ended on a signal ({signal.strsignal(-code)})")
    return ExitReason("crash", f"exited with code {code}")


@dataclass(frozen=True)
class WorkerExit:
    slot: int
    reason: ExitReason
    last_call: HandlerCall
    stacks: str
    shards: Mapping[int, Shard]
    """Those that the worker held, by shard id."""


class RecoveryPolicy:
    """One model's decisions. It does no input or output, other than to log them."""

    def __init__(
        self, model: str, measure: Measure, clock: Callable[[], float] = time.monotonic
    ) -> None:
        self.needs_headers = False
        """Whether the handler reads the headers, which makes them a part of its input."""
        self.audit_resumes_at: float | None = None
        self._model = model
        self._measure = measure
        self._clock = clock
        # The values of these three are the times at which the entries expire, in rising order.
        self._crashing_inputs: dict[tuple[int, int], float] = {}
        self._suspect_inputs: dict[tuple[int, int], float] = {}
        self._chunk_limits: dict[ChunkSize, float] = {}

    def recover(self, worker_exit: WorkerExit) -> list[Shard]:
        """Return the shards to run again. A request that is found to be the cause fails instead."""
        reason, call = worker_exit.reason, worker_exit.last_call
        quarantined, others, stepping, between_steps = _isolate(worker_exit)
        _log(self._model, worker_exit, quarantined + stepping)
        self._fail_streams(stepping, between_steps, worker_exit)
        limit = self._limit_chunks(call) if len(call.items) > 1 else None
        for shard in quarantined:
            shard.attempts += 1
            shard.quarantine_slot = worker_exit.slot
            if len(call.items) == 1:
                self._on_death_alone(shard, reason, call)
            else:
                # It may kill the next worker, so the other requests are answered before it.
                shard.priority, shard.chunk_limit = -1, limit
        for shard in others:
            shard.priority = max(shard.priority, 0)  # Otherwise repeated deaths could starve it.
        if call.is_audit:
            self.audit_resumes_at = self._clock() + PAUSE_AFTER_DEATH_SECONDS
        elif others and not call.items and reason.cause != "broken":
            # The worker may have died while it unpickled a request or pickled the answers. The
            # largest request is the likeliest cause.
            largest = max(others, key=lambda shard: shard.request.bytes)
            largest.attempts += 1
            if largest.attempts >= _MAX_ATTEMPTS_OUTSIDE_THE_HANDLER:
                what_happened = f"the worker {reason.description} on this request"
                largest.request.fail(_error(largest, reason, what_happened))
        return [shard for shard in others + quarantined if shard.is_unfinished]

    def refuse_crashing_inputs(self, shard: Shard) -> Shard | None:
        """Fail the items that have been found to crash workers, and return what is left to run."""
        if not (self._crashing_inputs or self._suspect_inputs):
            return shard
        for expiries in (self._crashing_inputs, self._suspect_inputs):
            _drop_expired(expiries, self._clock())
        request, context = shard.request, self._hash_of_context(shard.request)
        keys = {at: (_hash(request.items[at]), context) for at in shard.positions}
        shard.is_suspect = any(key in self._suspect_inputs for key in keys.values())
        refused = {at: None for at, key in keys.items() if key in self._crashing_inputs}
        if not refused:
            return shard
        fields = {"request_id": request.stats.id}
        logger.warning("Refused an input that has crashed workers.", extra={"fields": fields})
        self._lift_chunk_limits(request)
        rest = [each for each in shard.positions if each not in refused]
        parts = shard.split([[each] for each in refused] + ([rest] if rest else []))
        for part in parts[: len(refused)]:
            message = (
                f"{_label(part)}: the same input crashed the model in the last "
                f"{REMEMBER_SECONDS // 60} minutes, so it was not run. Leave it out"
            )
            request.fail_item(part, WorkerDied(message))
        return parts[-1] if parts[-1].is_unfinished else None

    def chunk_limit(self) -> ChunkSize:
        """The largest chunk that any of the model's workers may run now."""
        _drop_expired(self._chunk_limits, self._clock())
        return ChunkSize(*map(min, zip(ChunkSize(), *self._chunk_limits)))

    def _fail_streams(
        self, stepping: list[Shard], between_steps: list[Shard], worker_exit: WorkerExit
    ) -> None:
        """Fail the items that had sent a piece.

        They cannot run again to show which one crashes workers. So their inputs become suspects,
        and a suspect is refused once it has crashed a worker alone, in a later request.
        """
        reason, was_alone = worker_exit.reason, len(worker_exit.last_call.items) == 1
        for shard in stepping if reason.cause not in _TIMEOUTS else ():
            key = self._key(shard)
            is_certain = was_alone and reason.cause == "crash" and key in self._suspect_inputs
            self._remember(self._crashing_inputs if is_certain else self._suspect_inputs, key)
        for request in {shard.request for shard in stepping}:
            request.max_fatal_items -= 1
        for shard in stepping + between_steps:
            where = "on this item" if was_alone and shard in stepping else "during this stream"
            what_happened = f"{_label(shard)}: the worker {reason.description} {where}"
            _fail_fatal_item(shard, _error(shard, reason, what_happened))

    def _key(self, shard: Shard) -> tuple[int, int]:
        request = shard.request
        return _hash(request.items[shard.positions[0]]), self._hash_of_context(request)

    def _on_death_alone(self, shard: Shard, reason: ExitReason, call: HandlerCall) -> None:
        shard.priority = 1  # It runs first, to show whether it kills a new worker too.
        self._lift_chunk_limits(shard.request)
        attempts = _MAX_ATTEMPTS.get(reason.cause, _DEFAULT_MAX_ATTEMPTS)
        is_certain = shard.attempts >= (
            attempts if call.is_first else _MAX_ATTEMPTS_AFTER_OTHER_WORK
        )
        # A hang is not tried again, because each try holds up the worker for chunk_timeout.
        if reason.cause != "hang" and not is_certain:
            return
        # An input often hangs for a passing reason, such as a slow database, so it is not refused.
        if reason.cause not in _TIMEOUTS:
            self._remember(self._crashing_inputs, self._key(shard))
        what_happened = f"{_label(shard)}: the worker {reason.description} on this item"
        shard.request.max_fatal_items -= 1
        _fail_fatal_item(shard, _error(shard, reason, what_happened))

    def _hash_of_context(self, request: InflightRequest) -> int:
        """Hash what the handler is given beside an item."""
        headers = request.stats.request_headers.items() if self.needs_headers else ()
        kept = [each for each in sorted(headers) if each[0] not in _HEADERS_OF_ONE_REQUEST]
        return hash((_hash(request.parameters), *kept))

    def _limit_chunks(self, call: HandlerCall) -> ChunkSize | None:
        size = ChunkSize(len(call.items), call.load)
        if size.fits_in(call.largest_before):
            return None
        # A reload costs more than small chunks do, so each limit that fails doubles the divisor.
        divisor = 2 ** (1 + sum(size.fits_in(limit) for limit in self._chunk_limits))
        if size.load > call.largest_before.load:
            limit = ChunkSize(load=size.load / divisor)
        else:
            limit = ChunkSize(items=size.items / divisor)
        self._remember(self._chunk_limits, limit)
        self._measure(Metric.MEMORY_BACKOFFS_TOTAL)
        logger.warning(
            "That worker had never finished so large a chunk (%d items, a load of %g), so %s runs "
            "smaller ones for up to %d minutes. If this repeats, lower max_batch_size or "
            "max_batch_cost.",
            *size,
            self._model,
            REMEMBER_SECONDS // 60,
        )
        return limit

    def _lift_chunk_limits(self, request: InflightRequest) -> None:
        """One of the request's items kills by itself, which explains the deaths of its chunks."""
        for shard in request.shards:
            if shard.chunk_limit:
                self._chunk_limits.pop(shard.chunk_limit, None)

    def _remember(self, expiries: dict[_Key, float], key: _Key) -> None:
        expiries.pop(key, None)
        expiries[key] = self._clock() + REMEMBER_SECONDS
        if len(expiries) > _MAX_REMEMBERED_INPUTS:
            del expiries[next(iter(expiries))]


def _fail_fatal_item(shard: Shard, error: RequestError) -> None:
    if shard.request.fails_items and shard.request.max_fatal_items < 0:
        advice = "Too many of this request's items have ended a worker, so all of it fails"
        shard.request.fail(error.with_text(f"{error}. {advice}"))
    else:
        shard.request.fail_item(shard, error)


def run_order(shard: Shard) -> tuple[int, float]:
    return -shard.priority, shard.request.deadline


def _drop_expired(expiries: dict[_Key, float], now: float) -> None:
    while expiries and next(iter(expiries.values())) <= now:
        del expiries[next(iter(expiries))]


def _hash(value: object) -> int:
    # A classic handler's item is a whole request, some of which differs every time.
    return hash(pickle.dumps(getattr(value, "repeatable_part", value)))


class _Unfinished(NamedTuple):
    """The items that a worker held when it died. Only `others` has shards of several items."""

    in_handler: list[Shard]
    others: list[Shard]
    stepping: list[Shard]
    """Those that had sent a piece, and were inside the handler."""
    between_steps: list[Shard]
    """The others that had sent a piece."""


def _isolate(worker_exit: WorkerExit) -> _Unfinished:
    in_handler: defaultdict[int, set[int]] = defaultdict(set)
    for shard_id, position in worker_exit.last_call.items:
        in_handler[shard_id].add(position)
    found = _Unfinished([], [], [], [])
    for shard_id, shard in worker_exit.shards.items():
        if shard.request.is_settled:
            continue
        inside, unanswered = in_handler[shard_id], shard.request.unanswered(shard.positions)
        groups = [(found.in_handler, [at]) for at in unanswered if at in inside]
        groups += [
            (found.stepping if at in inside else found.between_steps, [at])
            for at in shard.request.partly_sent(shard.positions)
        ]
        if (rest := [at for at in unanswered if at not in inside]) or not groups:
            groups.append((found.others, rest))
        for (kind, _), part in zip(groups, shard.split([each for _, each in groups])):
            kind.append(part)
    return found


def _error(shard: Shard, reason: ExitReason, what_happened: str) -> RequestError:
    kind = DeadlineExceeded if reason.cause in _TIMEOUTS else WorkerDied
    message = f"{what_happened}, and was replaced"
    logger.error("%s.", message, extra={"fields": {"request_id": shard.request.stats.id}})
    return kind(f"{message}. The server's log has more")


def _log(model: str, worker_exit: WorkerExit, quarantined: list[Shard]) -> None:
    lines = [
        f"Replacing worker {worker_exit.slot} of {model}: it {worker_exit.reason.description}."
    ]
    if quarantined:
        shown = quarantined[:_MAX_LOGGED_ITEMS]
        names = [f"{_label(each)} of request {each.request.stats.id}" for each in shown]
        if len(shown) < len(quarantined):
            names.append("...")
        lines.append(f"In the handler: {', '.join(names)}")
    if worker_exit.last_call.is_audit:
        minutes = PAUSE_AFTER_DEATH_SECONDS // 60
        lines.append(f"It was auditing an item in float32. The audit pauses for {minutes} minutes.")
    if worker_exit.stacks:
        lines.append(worker_exit.stacks)
    fields = {"model": model, "cause": worker_exit.reason.cause}
    logger.error("%s", "\n".join(lines), extra={"fields": fields})


def _label(shard: Shard) -> str:
    return shard.request.item_label.format(shard.positions[0])
