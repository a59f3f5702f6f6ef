"""Private. surehand's logger."""

from __future__ import annotations

import logging
import re

logger = logging.getLogger("surehand")

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028\u2029]")


class _Formatter(logging.Formatter):
    """Indents continuation lines, so that text from a request cannot pose as a record.

    TorchServe acts on worker output that starts with `[PID]` or `[METRICS]`.
    """

    def format(self, record: logging.LogRecord) -> str:
        text = _CONTROL.sub(lambda match: ascii(match[0])[1:-1], super().format(record))
        return text.replace("\n", "\n    ")


def log_to_stderr() -> None:
    """For processes that surehand runs in as the server. Safe to call twice."""
    if logger.handlers:
        return
    handler = logging.StreamHandler()
    handler.setFormatter(_Formatter("%(asctime)s surehand[%(process)d] %(levelname)s %(message)s"))
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    logger.propagate = False
