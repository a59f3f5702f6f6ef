"""One request, as the engine sees it."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from surehand.errors import RequestError


@dataclass(eq=False)
class Job:
    items: Sequence[Any]
    parameters: Mapping[str, Any] = field(default_factory=dict)
    deadline: float = math.inf
    """On the clock of `time.monotonic`."""
    item_label: str = "instances[{}]"
    """How an error names an item."""
    first_index: int = 0
    """Where these items start, if they are only part of a request."""

    answers: list[Any] = field(default_factory=list, init=False)
    error: RequestError | None = field(default=None, init=False)
    done: bool = field(default=False, init=False)

    def label(self, index: int) -> str:
        return self.item_label.format(self.first_index + index)

    def result(self) -> list[Any]:
        if self.error:
            raise self.error
        return self.answers
