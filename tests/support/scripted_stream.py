"""A streaming handler whose item is a script. Tests serve this file."""

import itertools
import os
import time
from pathlib import Path

from surehand import InvalidInput, StreamHandler


class ScriptedStream(StreamHandler):
    """Sends each word, except that these are commands. A PATH is a file of the test's.

    `fail`, `refuse`, `crash`, `hang`, `sleep:SECONDS`, `long:SIZE`, `endless`, `flood`,
    `await:PATH`, `crash-once:PATH`, and `mark:PATH`, which writes the count of pieces there at the
    release.
    """

    examples = ["ready"]

    def stream(self, script: str, upper: bool = False):
        mark, sent = None, 0
        try:
            for word in script.split():
                command, _, path = word.partition(":")
                mark = Path(path) if command == "mark" else mark
                for piece in self._run(command, Path(path)):
                    sent += piece is not None
                    yield piece.upper() if piece and upper else piece
        finally:
            if mark:
                mark.with_suffix(".part").write_text(str(sent))
                mark.with_suffix(".part").rename(mark)

    def _run(self, command, path):
        if command == "fail":
            raise ValueError("the script failed")
        if command == "refuse":
            raise InvalidInput("the script refused")
        if command == "crash" or (command == "crash-once" and not path.exists()):
            path.touch() if command == "crash-once" else None
            os._exit(3)
        if command in ("hang", "sleep"):
            time.sleep(3600 if command == "hang" else float(path.name))
        while command == "await" and not path.exists():
            time.sleep(0.005)
            yield None
        while command == "endless":
            time.sleep(0.005)
            yield "on "
        if command == "flood":
            yield from (f"{count:>10000}" for count in itertools.count())
        if command == "long":
            yield "x" * int(path.name)
        if command not in ("await", "crash-once", "long", "mark"):
            yield command + " "
