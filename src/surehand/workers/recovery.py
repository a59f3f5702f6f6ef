"""After a worker's death: which of its work runs again, and which input is to blame.

Each item that was inside the handler runs again by itself. That costs a few small calls and one
more death, where halving the chunk would cost a death, and so a reload, at every level.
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
from surehand.workers.recorder import LastCall
from surehand.workers.request import Shard

# Something else may have ended the worker, so the less a death says, the more it takes to convict.
_STRIKES = {"hang": 1, "stall": 2, "crash": 2, "cuda": 2, "killed": 3}
_STRIKES_OUTSIDE_THE_HANDLER = 4
_FROM_OUTSIDE = (signal.SIGKILL, signal.SIGTERM, signal.SIGINT, signal.SIGHUP)


class ExitReason(NamedTuple):
    cause: str
    story: str
    """Follows "the worker"."""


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
        cause = "killed" if -code in _FROM_OUTSIDE else "crash"
        return ExitReason(cause, f"ended on a signal ({signal.strsignal(-code)})")
    return ExitReason("crash", f"exited with code {code}")


@dataclass(frozen=True)
class WorkerExit:
    slot: int
    ending: ExitReason
    last_call: LastCall
    stacks: str
    held: Mapping[int, Shard]
    """By ticket."""


def recover(model: str, death: WorkerExit) -> list[Shard]:
    """Fails the request that is proven guilty, if one is. Returns the work to run again."""
    held = {ticket: each for ticket, each in death.held.items() if not each.order.outcome.done()}
    inside: defaultdict[int, set[int]] = defaultdict(set)
    for ticket, position in death.last_call.items:
        inside[ticket].add(position)
    bystanders: list[Shard] = []
    suspects: list[Shard] = []
    for ticket, piece in held.items():
        unanswered = piece.order.unanswered(piece.positions)
        accused = [[each] for each in unanswered if each in inside[ticket]]
        others = [each for each in unanswered if each not in inside[ticket]]
        parts = piece.divide([*accused, others] if others or not accused else accused)
        suspects += parts[: len(accused)]
        bystanders += parts[len(accused) :]
    _log(model, death, suspects)
    for suspect in suspects:
        suspect.strikes += 1
        suspect.suspected_at = death.slot
        if len(death.last_call.items) == 1 and suspect.strikes >= _STRIKES[death.ending.cause]:
            _convict(suspect, f"{_label(suspect)}: ", "this item", death.ending)
    if bystanders and not death.last_call.items:
        # It may have died of taking in a request, or of sending out the answers.
        largest = max(bystanders, key=lambda piece: piece.order.size)
        largest.strikes += 1
        if largest.strikes >= _STRIKES_OUTSIDE_THE_HANDLER:
            _convict(largest, "", "this request", death.ending)
    return [each for each in bystanders + suspects if not each.order.outcome.done()]


def _convict(piece: Shard, where: str, what: str, ending: ExitReason) -> None:
    kind = DeadlineExceeded if ending.cause in ("hang", "stall") else WorkerDied
    message = f"{where}the worker {ending.story} on {what}, and was replaced"
    logger.error("%s.", message, extra={"fields": {"request_id": piece.order.stats.id}})
    piece.order.fail(kind(f"{message}. The server's log has more"))


def _log(model: str, death: WorkerExit, suspects: list[Shard]) -> None:
    lines = [f"Replacing worker {death.slot} of {model}: it {death.ending.story}."]
    if suspects:
        named = (f"{_label(each)} of request {each.order.stats.id}" for each in suspects[:64])
        lines.append(f"In the handler: {', '.join(named)}{', ...' * (len(suspects) > 64)}")
    fields = {"model": model, "cause": death.ending.cause}
    logger.error("%s", "\n".join(filter(None, [*lines, death.stacks])), extra={"fields": fields})


def _label(suspect: Shard) -> str:
    return suspect.order.call.item_label.format(suspect.positions[0])
