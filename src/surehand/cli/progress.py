"""What `serve` prints while its models load, and what `predict` prints while it works."""

from __future__ import annotations

import shlex
import sys
import time
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

from surehand.cli.console import echo
from surehand.cli.ports import Address
from surehand.core.errors import SetupError
from surehand.core.logs import logger, logs_json
from surehand.core.protocol.messages import dump_json

_RUNTIME_NAMES = {"onnx": "ONNX Runtime", "ctranslate2": "CTranslate2", "compile": "torch.compile"}
_PROGRESS_SECONDS = 5
_MAX_SAMPLE_LENGTH = 4000
_REDRAW_SECONDS = 0.2
_LINE_SECONDS = (10, 600)
"""The shortest and the longest gap between lines of progress in a log."""


class StartupProgress:
    """Prints plain lines, not a spinner, because the models write to the same terminal or log."""

    addresses: tuple[Address, Address]
    """The HTTP address and the gRPC address."""

    def __init__(self, names: Sequence[str], server: str) -> None:
        self.loading = list(names)
        self.serving: list[str] = []
        self.authorization = ""
        """The Authorization header for the sample curl command, to go between double quotes."""
        self.advice = ""
        self.scheme = "http"
        self.may_serve_none = False
        """Whether the server goes on if all of these fail, since others can be loaded later."""
        self._is_alone = len(names) == 1
        self._started = time.monotonic()
        self._next_at: float = _PROGRESS_SECONDS
        if names:
            echo(f"Loading {', '.join(names)} on {server}...")

    def tick(self) -> None:
        elapsed = time.monotonic() - self._started
        if self.loading and elapsed >= self._next_at:
            echo(f"Still loading {', '.join(self.loading)} ({elapsed:.0f} s)...")
            self._next_at = elapsed + max(_PROGRESS_SECONDS, elapsed / 4)

    def loaded(self, name: str, workers: int, summary: dict[str, Any]) -> None:
        upload = _upload_flags(summary["sample"][0]) if summary["sample"] else []
        if upload:
            curl = self._curl(f"/predictions/{name}", upload)
            note = "\nReplace FILE with the path of your file."
        else:
            curl = self._curl(f"/v1/models/{name}:predict", _json_flags(summary["sample"]))
            note = ""
            if not summary["examples"]:
                note = "\nThe handler has no examples, so put in your own item."
        if summary.get("fallback"):  # An older archive's worker has no such field.
            note += f"\nWarning: {summary['fallback']}"
        runtime = _RUNTIME_NAMES.get(summary.get("runtime", ""))
        handler = f"{summary['handler']} in {runtime}" if runtime else summary["handler"]
        self._serving(name, handler, workers, summary["device"], f"{curl}\n{note}")

    def loaded_classic(self, name: str, workers: int, device: str, handler: str) -> None:
        curl = self._curl(f"/predictions/{name}", ["-T", "FILE"])
        note = "The handler is TorchServe's kind, so send what you sent to TorchServe."
        self._serving(name, handler, workers, device, f"{curl}\n\n{note}")

    def _serving(self, name: str, handler: str, workers: int, device: str, example: str) -> None:
        http, grpc = self.addresses
        worker_text = f"1 worker on {device}" if workers == 1 else f"{workers} workers"
        echo(
            f"\nServing {name} at {self.scheme}://{http} "
            f"({handler}, {worker_text}, gRPC at {grpc}).\n\n  {example}"
        )
        self.serving.append(name)
        self._finish(name)

    def serving_none(self) -> None:
        http, grpc = self.addresses
        echo(f"Serving nothing at {self.scheme}://{http} (no model is loaded yet, gRPC at {grpc}).")
        echo(f"{self.advice}Press Ctrl-C to stop.")

    def failed(self, name: str, error: SetupError) -> None:
        """Report a failed load. Raise if no model is left to serve."""
        if self._is_alone and not self.may_serve_none:
            raise error
        logger.error("%s did not load. %s", name, error)
        self._finish(name)

    def _finish(self, name: str) -> None:
        self.loading.remove(name)
        if self.loading:
            return
        if self.serving:
            echo(f"{self.advice}Press Ctrl-C to stop.")
        elif self.may_serve_none:
            self.serving_none()
        else:
            raise SetupError("None of the models loaded. The causes are above.")

    def _curl(self, path: str, flags: list[str]) -> str:
        url = f"{self.scheme}://{self.addresses[0].for_clients()}{path}"
        key = f' -H "Authorization: {self.authorization}"' if self.authorization else ""
        command = ["curl", "-g"] if "[" in url else ["curl"]  # -g allows an IPv6 address.
        return shlex.join([*command, url, *flags]) + key


class RowProgress:
    """A bar on a terminal. Elsewhere it prints a line at growing intervals."""

    def __init__(self) -> None:
        from rich.progress import BarColumn, Progress, TextColumn

        self._has_bar = sys.stdout.isatty() and not logs_json()
        columns = BarColumn(), TextColumn("{task.description}")
        self._bar = Progress(*columns, auto_refresh=False, transient=True)
        self._task = self._bar.add_task("")
        self._start: tuple[float, int] | None = None
        """The time and the number of rows done at the first update."""
        self._next_at = 0.0
        self.scored, self.seconds = 0, 0.0
        """The work of this run, without loading, and without the rows that it resumed after."""

    def note(self, text: str) -> None:
        self.close()
        echo(text)

    def update(self, done: int, failed: int, total: int) -> None:
        now, (shortest, longest) = time.monotonic(), _LINE_SECONDS
        if self._start is None:
            self._start = now, done
            self._next_at = now if self._has_bar else now + shortest
        self.scored, self.seconds = done - self._start[1], now - self._start[0]
        if now < self._next_at:
            return
        text = f"{done:,} of {total:,} rows, {failed:,} failed"
        if self.scored:
            rate = self.scored / self.seconds
            text += f", {rate:,.1f} rows/s, {timedelta(seconds=round((total - done) / rate))} left"
        if self._has_bar:
            self._bar.start()
            self._bar.update(
                self._task, total=total, completed=done, description=text, refresh=True
            )
            self._next_at = now + _REDRAW_SECONDS
        else:
            echo(f"{text}.")
            self._next_at = now + min(longest, max(shortest, self.seconds / 4))

    def close(self) -> None:
        if self._bar.live.is_started:
            self._bar.stop()


def _json_flags(sample: list[Any]) -> list[str]:
    body = dump_json({"instances": sample}).decode()
    if len(body) > _MAX_SAMPLE_LENGTH:
        body = '{"instances":[]}'
    return ["-H", "Content-Type: application/json", "-d", body]


def _upload_flags(item: Any) -> list[str]:
    """Return curl's flags to send an item as a form, or none if the item has no file."""
    if _is_file(item):
        return ["-F", "data=@FILE"]
    if not isinstance(item, dict) or not any(map(_is_file, item.values())):
        return []
    flags = []
    for key, value in item.items():
        if _is_file(value):
            flags += ["-F", f"{key}=@FILE"]
        else:  # With -F, curl would read a text that starts with @ or < as a file's name.
            text = value if isinstance(value, str) else dump_json(value).decode()
            flags += ["--form-string", f"{key}={text}"]
    return flags if sum(map(len, flags)) <= _MAX_SAMPLE_LENGTH else []


def _is_file(value: Any) -> bool:
    # A summary from TorchServe has been through JSON.
    return isinstance(value, bytes) or (isinstance(value, dict) and list(value) == ["b64"])
