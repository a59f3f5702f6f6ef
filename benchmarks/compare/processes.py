"""A server's processes: pausing them, and what memory they hold."""

from __future__ import annotations

from collections import defaultdict
from contextlib import suppress

import psutil


class ProcessTree:
    def __init__(self, pid: int) -> None:
        root = psutil.Process(pid)
        self._members = [root, *root.children(recursive=True)]

    def pause(self) -> None:
        """Some servers poll while idle, which would take time from the one being measured."""
        for member in self._members:
            with suppress(psutil.NoSuchProcess):
                member.suspend()

    def resume(self) -> None:
        for member in self._members:
            with suppress(psutil.NoSuchProcess):
                member.resume()

    def resident_mb(self) -> float:
        """Quick enough to sample during a request."""
        return sum(member.memory_info().rss for member in self._members) / 1e6

    def proportional_mb(self) -> float:
        """The tree's PSS, were it alone on the machine.

        The kernel divides a mapped file, such as libtorch or the weights, among all the servers
        that are up. Here each file counts once, at the most that any member holds of it.
        """
        own, files = 0, defaultdict(int)
        for member in self._members:
            with suppress(psutil.NoSuchProcess):
                for mapped in member.memory_maps():
                    if mapped.path.startswith("/"):
                        own += mapped.anonymous
                        files[mapped.path] = max(files[mapped.path], mapped.rss - mapped.anonymous)
                    else:
                        own += mapped.pss
        return (own + sum(files.values())) / 1e6
