"""What the commands tell the person."""

from __future__ import annotations

import shlex
import signal
import time
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from surehand.cli.ports import Address

_PROGRESS_SECONDS = 5
_LONGEST_SAMPLE = 4000


def say(text: str) -> None:
    print(text, flush=True)


def stop_signals() -> list[signal.Signals]:
    """SIGINT even where a shell's `&` has ignored it, but not SIGHUP under nohup."""
    under_nohup = signal.getsignal(signal.SIGHUP) is signal.SIG_IGN
    return [signal.SIGINT, signal.SIGTERM, *([] if under_nohup else [signal.SIGHUP])]


class Progress:
    """Lines rather than a spinner: the model's own output shares the terminal, or a log file."""

    def __init__(self, name: str, server: str) -> None:
        self._name = name
        self._started = time.monotonic()
        self._next_at: float = _PROGRESS_SECONDS
        say(f"Loading {name} on {server}...")

    def tick(self) -> None:
        elapsed = time.monotonic() - self._started
        if elapsed >= self._next_at:
            say(f"Still loading {self._name} ({elapsed:.0f} s)...")
            self._next_at = elapsed + max(_PROGRESS_SECONDS, elapsed / 4)


def announce(
    name: str,
    http: Address,
    grpc: Address,
    workers: int,
    summary: dict[str, Any],
    headers: dict[str, str] | None = None,
    advice: str = "",
) -> None:
    from surehand.protocol.messages import dump_json

    url = f"http://{http.for_clients()}/v1/models/{name}:predict"
    body = dump_json({"instances": summary["sample"]}).decode()
    if len(body) > _LONGEST_SAMPLE:
        body = '{"instances":[]}'
    curl = ["curl", *["-g"] * ("[" in url), url, "-H", "Content-Type: application/json", "-d", body]
    for header, value in (headers or {}).items():
        curl += ["-H", f"{header}: {value}"]
    note = "" if summary["examples"] else "The handler has no examples, so put in your own item.\n"
    crew = f"1 worker on {summary['device']}" if workers == 1 else f"{workers} workers"
    say(
        f"\nServing {name} at http://{http} ({summary['handler']}, {crew}, gRPC at {grpc}).\n\n"
        f"  {shlex.join(curl)}\n\n{note}{advice}Press Ctrl-C to stop."
    )
