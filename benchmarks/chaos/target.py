"""The server of a run: how it is started, what can be done to it, and what it holds."""

from __future__ import annotations

import asyncio
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import psutil

from benchmarks.measuring import REPO
from support.servers import SUREHAND, Server, is_running, serve

WORKERS = 2
DESCRIPTOR_LIMIT = 1024

_IN_NAMESPACE = ["unshare", "--map-root-user", "--mount"]
_MOUNT = 'mount -t tmpfs -o size=4m tmpfs "$TMPDIR"'
# Like `surehand serve | tee log`, except that the server keeps the shell's process id.
_PIPED = 'exec "$@" > >(exec cat) 2>&1'


class Event(NamedTuple):
    """A line that the handler wrote."""

    kind: str
    pid: str
    detail: str


class Target:
    def __init__(self, server: Server, folder: Path, temporary: Path) -> None:
        self.server = server
        self._folder, self._temporary = folder, temporary
        named = {each.name(): each for each in server.descendants()}
        self._front = named.get("java") or psutil.Process(server.process.pid)
        self._output_reader = named["cat"]

    def events(self, *kinds: str) -> list[Event]:
        lines = (self._folder / "events").read_text().splitlines()
        return [Event(*line.split()) for line in lines if line.split()[0] in kinds]

    def order(self, fault: str, number: int) -> None:
        """Have whichever worker is next called bring this fault on itself."""
        (self._folder / "orders" / f"{fault}-{number}").touch()

    def workers(self) -> list[psutil.Process]:
        loaded = {int(event.pid) for event in self.events("load")}
        return [each for each in self._front.children() if each.pid in loaded and is_running(each)]

    def busy_workers(self) -> list[psutil.Process]:
        """Those that hold a stream."""
        return [each for each in self.workers() if (self._folder / f"busy-{each.pid}").exists()]

    def close_output(self) -> None:
        self._output_reader.kill()

    async def keep_temporary_folder_full(self) -> None:
        """Until cancelled. A dead worker's files would otherwise make room for the next one's."""
        with tempfile.TemporaryFile(buffering=0, dir=self._temporary) as filler:
            while True:
                with suppress(OSError):
                    while True:
                        filler.write(bytes(4096))
                await asyncio.sleep(0.01)

    def descriptors(self) -> int:
        return self._front.num_fds()

    def front_bytes(self) -> int:
        return self._front.memory_info().rss

    def front_peak_bytes(self) -> int:
        status = Path(f"/proc/{self._front.pid}/status").read_text()
        return int(re.search(r"VmHWM:\s*(\d+)", status)[1]) * 1024

    def worker_bytes(self) -> int:
        with suppress(psutil.NoSuchProcess):
            return max((each.memory_info().rss for each in self.workers()), default=0)
        return 0

    def stop(self) -> dict[str, int]:
        family = self.server.descendants()
        self.server.process.terminate()
        with suppress(subprocess.TimeoutExpired):
            self.server.process.wait(60)
        left = {each.pid for each in family if is_running(each)}
        children = [int(event.detail) for event in self.events("load")]
        return {
            "unclean stops": int(self.server.process.poll() != 0),
            "processes left": len(left | set(filter(_is_sleeping_child, children))),
            "files left": len(list(self._temporary.iterdir())),
        }


def _is_sleeping_child(pid: int) -> bool:
    with suppress(psutil.NoSuchProcess):
        process = psutil.Process(pid)
        return is_running(process) and process.cmdline() == ["sleep", "86400"]
    return False


@contextmanager
def start(host: str, handler: str = "unruly_handler.py") -> Iterator[Target]:
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryDirectory() as temporary:
        # A fixed heap, so that a leak in Java ends the run rather than hiding in lazy collection.
        env = {"TMPDIR": temporary, "JAVA_TOOL_OPTIONS": "-Xms256m -Xmx256m -XX:+AlwaysPreTouch"}
        shell = ["bash", "-c", _PIPED]
        if host == "kserve":
            _require_namespaces(env)
            script = f"{_MOUNT} && ulimit -n {DESCRIPTOR_LIMIT} && {_PIPED}"
            shell = [*_IN_NAMESPACE, "bash", "-c", script]
        settings = {"workers": WORKERS, "chunk_timeout": 2, "handler.folder": folder}
        flags = [f"--set={key}={value}" for key, value in settings.items()]
        source, command = REPO / "benchmarks" / handler, [*shell, "bash", *SUREHAND]
        with serve(source, *flags, host=host, command=command, env=env) as server:
            # This descriptor reaches into the server's namespace, and keeps the mount after it.
            mount = os.open(f"/proc/{server.process.pid}/root{temporary}", os.O_RDONLY)
            try:
                yield Target(server, Path(folder), Path(f"/proc/self/fd/{mount}"))
            finally:
                os.close(mount)


def _require_namespaces(env: dict[str, str]) -> None:
    command = [*_IN_NAMESPACE, "bash", "-c", _MOUNT]
    if subprocess.run(command, env={**os.environ, **env}).returncode:
        sys.exit(
            "Failed: the run needs a small temporary folder that it can fill, and could not mount "
            "one. Run it where `unshare --map-root-user --mount` is allowed."
        )
