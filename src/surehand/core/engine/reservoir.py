"""A random sample of a worker's recent items and their answers, in bounded memory."""

from __future__ import annotations

import io
import pickle
import random
from typing import Any, NamedTuple

from surehand.core.engine.scheduler import Job

MAX_ITEMS = 16
MAX_BYTES = 64_000_000
REMEMBERED_ITEMS = 10_000


class Answered(NamedTuple):
    """An item, all else that a hook may have read, and the answer that the caller got."""

    item: Any
    parameters: dict[str, Any]
    request_id: str
    headers: dict[str, str]
    answer: Any


class RecentKeys:
    """A set that forgets its oldest members."""

    def __init__(self) -> None:
        self._keys: dict[int, None] = {}

    def __contains__(self, key: int) -> bool:
        return key in self._keys

    def add(self, key: int) -> None:
        self._keys[key] = None
        if len(self._keys) > REMEMBERED_ITEMS:
            del self._keys[next(iter(self._keys))]


class Reservoir:
    """Every new item since the last `take` has the same chance of a place, while there is room.

    The items are pickled. That measures them, and leaves no reference to the rest of a request.
    """

    def __init__(self) -> None:
        self.bytes = 0
        self._held: dict[int, bytes] = {}
        self._taken = RecentKeys()
        self._offers_while_full = 0
        self._random = random.Random()  # The handler may have seeded the shared one.

    def __len__(self) -> int:
        return len(self._held)

    def offer(self, job: Job, index: int, answer: Any) -> None:
        if len(self._held) >= MAX_ITEMS:
            self._offers_while_full += 1
            if self._random.random() * (MAX_ITEMS + self._offers_while_full) >= MAX_ITEMS:
                return
        given, stats = (job.items[index], dict(job.parameters)), job.stats
        key = key_of(given)
        if key is None or key in self._held or key in self._taken:
            return
        content = pickle.dumps((*given, stats.id, dict(stats.request_headers), answer))
        if len(content) > MAX_BYTES:
            return
        while len(self._held) >= MAX_ITEMS or self.bytes + len(content) > MAX_BYTES:
            self._remove_any()
        self._held[key] = content
        self.bytes += len(content)

    def take(self) -> Answered:
        key, content = self._remove_any()
        self._taken.add(key)
        self._offers_while_full = 0
        return Answered(*pickle.loads(content))

    def clear(self) -> None:
        self._held, self.bytes = {}, 0

    def _remove_any(self) -> tuple[int, bytes]:
        key = self._random.choice(list(self._held))
        content = self._held.pop(key)
        self.bytes -= len(content)
        return key, content


def key_of(value: Any) -> int | None:
    """Return a hash of the value's content, or None if it cannot be pickled."""
    content = io.BytesIO()
    try:
        _ContentPickler(content).dump(value)
    except Exception:  # What `preprocess` returns, or `Client` is given, can be any object.
        return None
    return hash(content.getvalue())


class _ContentPickler(pickle.Pickler):
    """torch would write a tensor's address, and all of the tensor that it is a view of."""

    def reducer_override(self, value: Any) -> Any:
        if hasattr(type(value), "detach") and hasattr(type(value), "numpy"):
            return list, (value.detach().cpu().double().numpy(),)
        return NotImplemented
