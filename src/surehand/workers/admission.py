"""Deciding whether a model can take one more request, and estimating how long its queue is."""

from __future__ import annotations

from surehand.core.errors import QueueFull
from surehand.core.settings import Settings

# The scheduler alternates between small and large requests, so either kind may get only half of
# a worker's time.
_WORST_SLOWDOWN = 2
# A request with less than this share of the timeout ahead of it would gain nothing by retrying.
_NEGLIGIBLE_SHARE = 0.05
_STREAM_WEIGHT = 1 / 8


class AdmissionController:
    """Counts the work that a model has accepted and not answered, and refuses more with a 429.

    An empty queue admits anything, so that no request is too large ever to get in.
    """

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.items = 0
        self.bytes = 0
        self.seconds_per_item = 0.0
        """The time that one item adds to the queue while every worker is busy."""
        self.stream_places = 0
        """How many items the workers run at once as streams. Those items are not waiting."""
        self._small_items = 0
        """The items of requests that fit in one chunk, which overtake larger requests."""

    def check_bytes(self, more: int, own: int) -> None:
        """`own` is how many of the counted bytes belong to the request that asks for `more`."""
        limit = self.settings.max_queue_bytes
        if self.bytes > own and self.bytes + more > limit:
            raise QueueFull(f"the queue is full (max_queue_bytes is {limit:,}). Try again later")

    def check_items(self, count: int) -> None:
        limit = self.settings.max_queue
        if self.items and self.items + count > limit:
            raise QueueFull(f"the queue is full (max_queue is {limit:,}). Try again later")
        self.check_time(count)

    def check_time(self, count: int, counted: int = 0) -> None:
        """Refuse a request that might time out. `counted` of its items are in the queue already."""
        timeout = self.settings.timeout
        waiting = self._small_items if self._is_small(count) else self.items
        ahead = (waiting - counted - self.stream_places) * self.seconds_per_item
        needed = _WORST_SLOWDOWN * ahead + count * self.seconds_per_item
        if needed > timeout and ahead > _NEGLIGIBLE_SHARE * timeout:
            raise QueueFull(
                f"about {ahead:,.1f} s of work is waiting, so this request might not finish "
                f"within timeout ({timeout:,g} s). Try again later"
            )

    def add_items(self, change: int, request_items: int) -> None:
        self.items += change
        if self._is_small(request_items):
            self._small_items += change

    def _is_small(self, count: int) -> bool:
        return count <= self.settings.max_batch_size


class ServiceTimeEstimator:
    """Runs in a worker, and estimates the time that an item takes when chunks are full."""

    def __init__(self, chunk_items: int) -> None:
        self.seconds_per_item = 0.0
        self._chunk_items = chunk_items
        self._unattributed_seconds = 0.0
        self._single_item_seconds = 0.0

    def record_stream(self, seconds: float) -> None:
        """Streams differ widely in length, so one moves the estimate only a little."""
        self.seconds_per_item += (seconds - self.seconds_per_item) * _STREAM_WEIGHT

    def record_step(self, seconds: float, answered: int, is_work_waiting: bool) -> None:
        seconds += self._unattributed_seconds
        # A step that only preprocesses is charged to the items that the next step answers.
        self._unattributed_seconds = seconds if is_work_waiting and not answered else 0.0
        if not answered:
            return
        if is_work_waiting:
            sample = seconds / answered
        else:
            # This chunk was not full, and on a GPU a full one may take no longer. So count only
            # the time by which it was slower than a single item.
            if answered == 1:
                self._single_item_seconds = seconds
            growth = (seconds - self._single_item_seconds) / answered
            sample = max(seconds / self._chunk_items, growth)
        # The estimate rises at once and falls slowly, since a request that is admitted by mistake
        # waits for its whole timeout.
        self.seconds_per_item = max(sample, (sample + self.seconds_per_item) / 2)
