"""Checks a lower precision against float32 on live traffic, and falls back if they part."""

from __future__ import annotations

import time
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from contextvars import copy_context
from operator import attrgetter
from typing import Any

from surehand.core.acceleration.float32 import in_float32
from surehand.core.acceleration.plan import HALF_PRECISIONS, AccelerationPlan, is_audited
from surehand.core.devices.resources import release_memory, without_gradients
from surehand.core.engine.agreement import agree
from surehand.core.engine.cusum import Cusum
from surehand.core.engine.hooks import Hooks
from surehand.core.engine.observer import Observer
from surehand.core.engine.reservoir import RecentKeys, Reservoir, key_of
from surehand.core.engine.scheduler import HookContext, Job
from surehand.core.engine.watchdog import Watchdog
from surehand.core.errors import OutOfMemory, RequestError, SetupError
from surehand.core.logs import logger
from surehand.core.metrics.recording import stop_recording
from surehand.core.schema.signature import Signature
from surehand.core.telemetry import Metric, RequestStats

SHARE_OF_TIME = 0.01
SHARE_WHEN_SUSPICIOUS = 0.1
"""An idle worker reaches a decision sooner once it has seen several disagreements."""
IDLE_SECONDS = 0.05
"""A shorter pause is most likely a caller between two requests."""
PATIENCE_SECONDS = 1
"""For this long an audit that is due waits for an idle moment. Then it runs between two chunks."""
PAUSE_AFTER_DEATH_SECONDS = 600
SHARE_FOR_SAMPLING = 0.005
"""Sampling copies an item and its parameters, which takes long if they are large."""


def audit_for(
    handler: Any,
    signature: Signature,
    watchdog: Watchdog,
    plan: AccelerationPlan,
    may_repeat_items: bool,
) -> Audit | None:
    """Return the audit that the settings ask for, if any. Refuse one that could not work."""
    agreement, precision = plan.settings.agreement, plan.settings.precision
    if not is_audited(plan.settings):
        if agreement is not None:
            logger.info("Not auditing: agreement is for a lower precision than %s.", precision)
        return None
    if plan.generates or signature.is_stream_handler:
        problem = "generated answers cannot be compared"
    elif signature.async_hooks or not may_repeat_items:
        problem = "its hooks may not run twice for one item"
    elif not plan.modules or (
        plan.applies_precision and plan.settings.precision in HALF_PRECISIONS
    ):
        problem = "surehand cannot run its model in both precisions"
    elif len(plan.fallbacks) >= plan.modules:
        return None  # It has been in float32 from the start.
    else:
        logger.info("Auditing %s against float32, for %g%% agreement.", precision, agreement)
        return Audit(Hooks(handler, signature, watchdog), signature, plan, _has_one_label(handler))
    name = type(handler).__name__
    raise SetupError(f"{name} cannot be audited, because {problem}. Remove the setting agreement.")


def _has_one_label(handler: Any) -> bool:
    """Then the score is the answer. Traffic cannot tell, because a second label may be rare."""
    try:
        return bool(attrgetter("model.config.num_labels")(handler) == 1)
    except AttributeError:
        return False


class Audit:
    """Runs sampled items again in float32, one at a time, within a share of the worker's time.

    An item goes through all its hooks, because `agree` compares the answers that callers get.
    """

    def __init__(
        self, hooks: Hooks, signature: Signature, plan: AccelerationPlan, has_one_label: bool
    ) -> None:
        assert plan.settings.agreement
        self.has_fallen_back = False
        self._hooks = hooks
        self._signature = signature
        self._plan = plan
        self._test = Cusum(plan.settings.agreement / 100)
        self._sample = Reservoir()
        self._counted_values = RecentKeys()
        self._labels_vary = not has_one_label
        self._sampling_paid_at = 0.0
        self._due_at = 0.0
        self._answered_at = 0.0
        self._has_run = False
        self._has_warned = False

    def warm_up(self, examples: Sequence[Any]) -> None:
        """The first pass in float32 is slow, so it should not hold up a request."""
        with suppress(RequestError), without_gradients(), in_float32():
            context = HookContext(self._signature.bind({}), RequestStats())
            for example in examples[:1]:
                self._finish(self._preprocess(example, context), context)

    def precision(self) -> AbstractContextManager[None]:
        """The engine calls the handler inside this."""
        return in_float32() if self.has_fallen_back else nullcontext()

    def note_answer(self, job: Job, index: int, answer: Any) -> None:
        if self.has_fallen_back:
            return
        now = self._answered_at = time.monotonic()
        if not self._sample:
            self.postpone(now)  # Time without items earns no audits.
        if self._sampling_paid_at <= now + PATIENCE_SECONDS:
            self._sample.offer(job, index, answer)
            spent = time.monotonic() - now
            self._sampling_paid_at = max(self._sampling_paid_at, now) + spent / SHARE_FOR_SAMPLING

    def postpone(self, until: float) -> None:
        self._due_at = max(self._due_at, until)

    def seconds_until_due(self, is_idle: bool = True) -> float | None:
        """Return None if there is nothing to audit."""
        if not self._sample:
            return None
        latest = self._due_at + PATIENCE_SECONDS
        when_idle = max(self._due_at, self._answered_at + IDLE_SECONDS)
        return max(0.0, (min(when_idle, latest) if is_idle else latest) - time.monotonic())

    def run_if_due(self, is_idle: bool, observer: Observer) -> bool:
        """Audit one item, if it is time to. Return whether it was."""
        if self.seconds_until_due(is_idle) != 0:
            return False
        observer.before_audit()
        if not self._has_run:  # Prometheus cannot see the rise of a series that starts at 1.
            self._has_run = True
            observer.measure(Metric.AUDIT_FALLBACKS_TOTAL, 0)
            for each in ("agreed", "disagreed", "failed"):
                observer.measure(Metric.AUDITED_ITEMS_TOTAL, 0, each)
        started = time.monotonic()
        if outcome := copy_context().run(self._audit_one):
            observer.measure(Metric.AUDITED_ITEMS_TOTAL, 1, outcome)
        self.postpone(started - PATIENCE_SECONDS)
        share = SHARE_WHEN_SUSPICIOUS if is_idle and self._test.is_suspicious else SHARE_OF_TIME
        self._due_at += (time.monotonic() - started) / share
        if self._test.has_alarm:
            self._fall_back()
            observer.measure(Metric.AUDIT_FALLBACKS_TOTAL)
        return True

    def _audit_one(self) -> str | None:
        """Return the outcome, or None if the item is a repeat."""
        stop_recording()
        try:
            item, parameters, request_id, headers, served = self._sample.take()
            stats = RequestStats(request_id, request_headers=headers)
            context = HookContext(self._signature.bind(parameters), stats)
            with in_float32():
                value = self._preprocess(item, context)
                if self._is_repeat(value):
                    return None
                expected = self._finish(value, context)
            agrees = agree(expected, served, self._labels_vary)
        except Exception as error:  # An answer can be any object, so comparing it can fail too.
            self._warn_once(error)
            is_out_of_memory = isinstance(error, OutOfMemory)
        else:
            self._test.add(is_miss=not agrees)
            return "agreed" if agrees else "disagreed"
        if is_out_of_memory:  # Inside the except block, the traceback holds the tensors.
            release_memory()
        return "failed"

    def _preprocess(self, item: Any, context: HookContext) -> Any:
        value = self._hooks.preprocess(self._hooks.validate(item), context)
        self._hooks.cost(value, context)
        return value

    def _finish(self, value: Any, context: HookContext) -> Any:
        [answer] = self._hooks.predict([value], [context])
        return self._hooks.postprocess(answer, context)

    def _is_repeat(self, value: Any) -> bool:
        """Texts that differ only in spaces, say, have the same tokens and are one input."""
        key = key_of(value)
        if key is None:
            return False
        is_repeat = key in self._counted_values
        self._counted_values.add(key)
        return is_repeat

    def _warn_once(self, error: Exception) -> None:
        if not self._has_warned:
            self._has_warned = True
            # The error's message is left out of the log, because it may quote the input.
            kind = type(error.__cause__ or error).__name__
            logger.warning("The audit skips items that fail in float32, as one did with %s.", kind)

    def _fall_back(self) -> None:
        test, wanted = self._test, self._plan.settings.agreement
        self.has_fallen_back = True
        self._sample.clear()
        self._plan.fall_back(
            f"{test.misses:,} of the last {test.items:,} audited answers differed from float32's, "
            f"so agreement is below {wanted:g}%. Run surehand tune on recent inputs"
        )
