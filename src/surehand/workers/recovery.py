"""Crash recovery: which of a dead worker's items run again, and which one caused its death.

Each item that was inside the handler is quarantined, which means that it runs again by itself.
That costs a few small calls and one more crash. Halving the chunk instead would cost a crash, and
so a reload of the model, at every level.
"""

from __future__ import annotations

import signal
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from surehand.core.engine.watchdog import BROKEN_CUDA_EXIT_CODE, HANG_SIGNAL
from surehand.core.errors import DeadlineExceeded, WorkerDied
from surehand.core.logs import logger
from surehand.workers.ipc import HandlerCall
from surehand.workers.request import Shard

# How many workers must die on an item before its request fails. A cause that could also lie
# elsewhere, such as a kill from outside, needs more.
_MAX_ATTEMPTS = {"hang": 1, "stall": 2, "crash": 2, "cuda": 2, "killed": 3}
_MAX_ATTEMPTS_OUTSIDE_THE_HANDLER = 4
_EXTERNAL_SIGNALS = (signal.SIGKILL, signal.SIGTERM, signal.SIGINT, signal.SIGHUP)
_MAX_LOGGED_ITEMS = 64


class ExitReason(NamedTuple):
    cause: str
    """The label in the restarts metric."""
    description: str
    """It completes a sentence that starts with "the worker"."""


STALL = ExitReason("stall", "did nothing for longer than chunk_timeout")


def exit_reason_of(code: int | None) -> ExitReason:
    if code is None:
        return ExitReason("crash", "closed its connection")
    if code == -HANG_SIGNAL:
        return ExitReason("hang", "ran past chunk_timeout")
    if code == BROKEN_CUDA_EXIT_CODE:
        return ExitReason("cuda", "lost its CUDA context")
    if code == -signal.SIGKILL:
        return ExitReason("killed", "was killed (most often for want of memory)")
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


def recover(model: str, worker_exit: WorkerExit) -> list[Shard]:
    """Return the shards to run again. A request that has used up its attempts fails instead."""
    reason, in_handler = worker_exit.reason, worker_exit.last_call.items
    quarantined, others = _isolate(worker_exit)
    _log(model, worker_exit, quarantined)
    for shard in quarantined:
        shard.attempts += 1
        shard.quarantine_slot = worker_exit.slot
        if len(in_handler) == 1 and shard.attempts >= _MAX_ATTEMPTS[reason.cause]:
            _fail(shard, reason, f"{_label(shard)}: the worker {reason.description} on this item")
    if others and not in_handler:
        # The worker may have died while it unpickled a request or pickled the answers. The
        # largest request is the likeliest cause.
        largest = max(others, key=lambda shard: shard.request.bytes)
        largest.attempts += 1
        if largest.attempts >= _MAX_ATTEMPTS_OUTSIDE_THE_HANDLER:
            _fail(largest, reason, f"the worker {reason.description} on this request")
    return [shard for shard in others + quarantined if not shard.request.is_settled]


def _isolate(worker_exit: WorkerExit) -> tuple[list[Shard], list[Shard]]:
    """Return a shard for each item that was inside the handler, and shards of the other items."""
    in_handler: defaultdict[int, set[int]] = defaultdict(set)
    for shard_id, position in worker_exit.last_call.items:
        in_handler[shard_id].add(position)
    isolated: list[Shard] = []
    others: list[Shard] = []
    for shard_id, shard in worker_exit.shards.items():
        if shard.request.is_settled:
            continue
        unanswered = shard.request.unanswered(shard.positions)
        singles = [[each] for each in unanswered if each in in_handler[shard_id]]
        rest = [each for each in unanswered if each not in in_handler[shard_id]]
        parts = shard.split([*singles, rest] if rest or not singles else singles)
        isolated += parts[: len(singles)]
        others += parts[len(singles) :]
    return isolated, others


def _fail(shard: Shard, reason: ExitReason, what_happened: str) -> None:
    kind = DeadlineExceeded if reason.cause in ("hang", "stall") else WorkerDied
    message = f"{what_happened}, and was replaced"
    logger.error("%s.", message, extra={"fields": {"request_id": shard.request.stats.id}})
    shard.request.fail(kind(f"{message}. The server's log has more"))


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
    if worker_exit.stacks:
        lines.append(worker_exit.stacks)
    fields = {"model": model, "cause": worker_exit.reason.cause}
    logger.error("%s", "\n".join(lines), extra={"fields": fields})


def _label(shard: Shard) -> str:
    return shard.request.item_label.format(shard.positions[0])
