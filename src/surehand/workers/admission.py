"""What a model has accepted and not yet answered, and whether it can take more."""

from __future__ import annotations

from surehand.core.errors import QueueFull
from surehand.core.settings import Settings

# Small and large requests take turns, so what is ahead of either may get only half the time.
_TURNS = 2
_NEGLIGIBLE_SHARE = 0.05  # Of the timeout. A request with less ahead gains nothing by coming back.


class AdmissionController:
    """An empty one admits anything, so that no request is too large ever to get in."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.items = 0
        self.bytes = 0
        self.seconds_per_item = 0.0
        """With every worker busy."""
        self._small_items = 0

    def check_bytes(self, more: int, own: int) -> None:
        limit = self.settings.max_queue_bytes
        if self.bytes > own and self.bytes + more > limit:
            raise QueueFull(f"the queue is full (max_queue_bytes is {limit:,}). Try again later")

    def check_items(self, count: int) -> None:
        limit = self.settings.max_queue
        if self.items and self.items + count > limit:
            raise QueueFull(f"the queue is full (max_queue is {limit:,}). Try again later")
        self.check_time(count)

    def check_time(self, count: int, counted: int = 0) -> None:
        """`counted` of the request's items are in the backlog already."""
        timeout, waiting = self.settings.timeout, self.items
        if self._is_small(count):
            waiting = self._small_items
        ahead = (waiting - counted) * self.seconds_per_item
        needed = _TURNS * ahead + count * self.seconds_per_item
        if needed > timeout and ahead > _NEGLIGIBLE_SHARE * timeout:
            raise QueueFull(
                f"about {ahead:,.1f} s of work is waiting, so this request might not finish "
                f"within timeout ({timeout:,g} s). Try again later"
            )

    def add_items(self, change: int, request_items: int) -> None:
        self.items += change
        self._small_items += change * self._is_small(request_items)

    def _is_small(self, count: int) -> bool:
        return count <= self.settings.max_batch_size
