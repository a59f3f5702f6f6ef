"""What `serve` says while its models load, and once they have."""

from __future__ import annotations

import shlex
import time
from collections.abc import Sequence
from typing import Any

from surehand.cli.console import say
from surehand.cli.ports import Address
from surehand.errors import SetupError
from surehand.logs import logger
from surehand.protocol.messages import dump_json

_PROGRESS_SECONDS = 5
_LONGEST_SAMPLE = 4000


class Announcer:
    """Lines rather than a spinner: the model's own output shares the terminal, or a log file."""

    addresses: tuple[Address, Address]
    """HTTP and gRPC."""

    def __init__(self, names: Sequence[str], server: str) -> None:
        self.loading = list(names)
        self.serving: list[str] = []
        self.authorization = ""
        """The header's value, as a shell reads it between double quotes."""
        self.advice = ""
        self._is_alone = len(names) == 1
        self._started = time.monotonic()
        self._next_at: float = _PROGRESS_SECONDS
        say(f"Loading {', '.join(names)} on {server}...")

    def tick(self) -> None:
        elapsed = time.monotonic() - self._started
        if self.loading and elapsed >= self._next_at:
            say(f"Still loading {', '.join(self.loading)} ({elapsed:.0f} s)...")
            self._next_at = elapsed + max(_PROGRESS_SECONDS, elapsed / 4)

    def loaded(self, name: str, workers: int, summary: dict[str, Any]) -> None:
        http, grpc = self.addresses
        crew = f"1 worker on {summary['device']}" if workers == 1 else f"{workers} workers"
        note = (
            "" if summary["examples"] else "\nThe handler has no examples, so put in your own item."
        )
        say(
            f"\nServing {name} at http://{http} ({summary['handler']}, {crew}, gRPC at {grpc}).\n\n"
            f"  {self._curl(name, summary['sample'])}\n{note}"
        )
        self.serving.append(name)
        self._settle(name)

    def failed(self, name: str, error: SetupError) -> None:
        """Raises once there is no model left to serve."""
        if self._is_alone:
            raise error
        logger.error("%s did not load. %s", name, error)
        self._settle(name)

    def _settle(self, name: str) -> None:
        self.loading.remove(name)
        if not self.loading and not self.serving:
            raise SetupError("None of the models loaded. The causes are above.")
        if not self.loading:
            say(f"{self.advice}Press Ctrl-C to stop.")

    def _curl(self, name: str, sample: list[Any]) -> str:
        url = f"http://{self.addresses[0].for_clients()}/v1/models/{name}:predict"
        body = dump_json({"instances": sample}).decode()
        if len(body) > _LONGEST_SAMPLE:
            body = '{"instances":[]}'
        words = ["curl", *["-g"] * ("[" in url), url, "-H", "Content-Type: application/json"]
        key = f' -H "Authorization: {self.authorization}"' if self.authorization else ""
        return shlex.join([*words, "-d", body]) + key
