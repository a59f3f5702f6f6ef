"""Streaming models for fault runs. An item is "fate:token:length:width".

Its pieces are "token/0;", "token/1;" and so on, each padded to the width. After `length` of them,
the fate happens. The `folder` option is as in `unruly_handler.py`.
"""

import itertools
import os
import subprocess
from pathlib import Path

from unruly_handler import DEATHS

from surehand import Done, StreamHandler


class SpoiledStep(Exception):
    pass


class OneByOne(StreamHandler):
    max_batch_size = 16
    examples = ["ok:warm:2:0"]

    def load(self, model_dir, device):
        self.folder, self.open_streams = Path(self.options["folder"]), 0
        self.busy = self.folder / f"busy-{os.getpid()}"
        self.note("load", subprocess.Popen(["sleep", "86400"]).pid)

    def stream(self, item: str):
        fate, token, length, width = item.split(":")
        self.count_streams(1)
        try:
            for number in itertools.islice(itertools.count(), int(length)):
                if number % 5 == 3:
                    yield None
                yield f"{token}/{number};".rjust(int(width))
            if fate != "ok":
                self.note(fate, token)
                DEATHS.get(fate, lambda: None)()
                raise SpoiledStep if fate == "spoil" else RuntimeError("no")
        finally:
            self.count_streams(-1)

    def count_streams(self, change):
        """The file exists while this worker has a stream that has not been released."""
        self.open_streams += change
        if not self.open_streams:
            self.busy.unlink()
        elif self.open_streams == change:
            self.busy.touch()

    def note(self, event, detail):
        with (self.folder / "events").open("a") as file:
            print(event, os.getpid(), detail, file=file)


class Batched(OneByOne):
    """The fate "spoil" fails a whole step, after some of its streams have advanced."""

    def start_stream(self, item: str):
        return self.stream(item)

    def step_streams(self, states):
        return [self.advance(state) for state in states]

    def advance(self, state):
        try:
            return next(state, Done())
        except RuntimeError as error:
            return error

    def release_stream(self, state):
        state.close()
