"""One request, as the engine sees it."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from surehand.core.errors import RequestError
from surehand.core.telemetry.request_stats import RequestStats


@dataclass(eq=False)
class Job:
    items: Sequence[Any]
    parameters: Mapping[str, Any] = field(default_factory=dict)
    deadline: float = math.inf
    """On the clock of `time.monotonic`."""
    item_label: str = "instances[{}]"
    """How an error names an item."""
    stats: RequestStats = field(default_factory=RequestStats)
    positions: Sequence[int] = ()
    """Where these items stand in their request, if they are only part of it."""
    alone: bool = False
    """Whether to keep it out of other requests' chunks."""

    answers: list[Any] = field(default_factory=list, init=False)
    answered: list[int] = field(default_factory=list, init=False)
    """The index of each answer, as it comes."""
    error: RequestError | None = field(default=None, init=False)
    done: bool = field(default=False, init=False)

    def label(self, index: int) -> str:
        return self.item_label.format(self.positions[index] if self.positions else index)

    def result(self) -> list[Any]:
        if self.error:
            raise self.error
        return self.answers
