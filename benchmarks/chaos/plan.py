"""What each request of a run holds, and at which request each fault starts."""

from __future__ import annotations

import random
from typing import NamedTuple

CRASHING = ("segfault", "exit", "kill")
DEADLY = ("hang", *CRASHING)
ROUTES = ("plain", "v1", "v2")
# The end of the run has no deaths, so that a leak in a worker would have time to show.
SHARE_WITH_FAULTS = 0.75


class Request(NamedTuple):
    number: int
    route: str
    size: int
    fate: str
    """What one of the items does to the handler. See `unruly_handler.py`."""
    culprit: int
    """That item's position."""

    @property
    def tokens(self) -> list[str]:
        return [f"{self.number}.{index}" for index in range(self.size)]


class Plan:
    def __init__(self, requests: int, rounds: int, seed: int, is_built_in: bool) -> None:
        """Each round has one of every fault, in random order."""
        rng = random.Random(seed)
        self.is_built_in = is_built_in
        self.requests = requests
        self.faults: dict[int, str] = {}
        """Those that no input causes, by the number of the request at which they start."""
        self._routes = rng.choices(ROUTES, k=requests)
        self._sizes = rng.choices([1, 3, 20, 200], [900, 90, 9, 1], k=requests)
        self._fates = rng.choices(["ok", "bulky", "raise", "exhaust"], [985, 5, 8, 2], k=requests)
        faults_end = int(requests * SHARE_WITH_FAULTS)
        kinds = [*DEADLY, "kill_worker", "break_worker"]
        if is_built_in:
            kinds += ["crash_worker", "flood", "open_idle_connections", "fill_temporary_folder"]
            for number in range(0, faults_end, 500):
                self._routes[number], self._sizes[number] = "v1", 40
                self._fates[number] = "fragile"
        turns = [kind for _ in range(rounds) for kind in rng.sample(kinds, len(kinds))]
        turns.insert(len(turns) // 2, "close_output")
        gap = faults_end // (len(turns) + 1)
        for turn, kind in enumerate(turns, 1):
            number = turn * gap + rng.randrange(gap)
            if kind in DEADLY:
                self._fates[number] = kind
            else:
                self.faults[number] = kind

    def request(self, number: int) -> Request:
        size = self._sizes[number]
        return Request(number, self._routes[number], size, self._fates[number], number % size)
