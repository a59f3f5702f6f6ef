"""Bounds the values of labels, since a server keeps each series until it stops."""

from __future__ import annotations

from collections.abc import Mapping

from surehand.core import errors
from surehand.core.errors import quote
from surehand.core.logs import logger
from surehand.core.metrics.samples import Definition, Labels

MAX_SERIES = 1000
"""The most combinations of label values in one metric. Later ones share one more series."""
OVERFLOW = "overflow"
_MAX_HANDLER_CODES = 100
_OWN_CODES = {"ok", *(each.code for each in vars(errors).values() if hasattr(each, "code"))}


def limit_series(definition: Definition, labels: Labels, known: Mapping[Labels, object]) -> Labels:
    """Return `labels`, or those of the overflow series if the metric has no room for them."""
    if labels in known or len(known) < MAX_SERIES:
        return labels
    overflow = (OVERFLOW,) * len(labels)
    if overflow not in known:
        logger.warning(
            'The metric %s has %d series, so new label values now count as "%s". '
            "Label it by something that has fewer values.",
            *(quote(definition.name), MAX_SERIES, OVERFLOW),
        )
    return overflow


class CodeLimit:
    """Bounds the `code` label of one model's requests, since a handler may invent any code."""

    def __init__(self) -> None:
        self._seen: set[str] = set()

    def label(self, code: str) -> str:
        if code in _OWN_CODES or code in self._seen:
            return code
        if len(self._seen) >= _MAX_HANDLER_CODES:
            code = OVERFLOW
            if code not in self._seen:
                logger.warning(
                    'The handler has used %d error codes, so new ones now count as "%s" in '
                    "surehand_requests_total. Put what varies in the error's message.",
                    *(_MAX_HANDLER_CODES, OVERFLOW),
                )
        self._seen.add(code)
        return code
