"""Echoes what it gets, misbehaves on request, and notes each load in a file."""

import os
import sys
import threading
import time
from dataclasses import dataclass
from pathlib import Path

from surehand import Handler, InvalidInput


@dataclass
class Seen:
    """A second class in the file, which TorchServe by itself refuses."""

    item: object
    pid: int
    chunk: list


class Probe(Handler):
    max_batch_size = 16
    examples = ["warm"]

    def load(self, model_dir, device):
        if "loads" in self.options:
            with Path(self.options["loads"]).open("a") as file:
                file.write(f"{os.getpid()}\n")
        while "gate" in self.options and not Path(self.options["gate"]).exists():
            time.sleep(0.02)
        return {"lock": threading.Lock()}  # Like many models, it cannot be pickled.

    def predict(self, items, pause: float = 0.0, tell: bool = False, mark: str = ""):
        if mark:
            with Path(self.options["loads"]).with_name(mark).open("a") as file:
                file.write(f"{len(items)}\n")
        time.sleep(pause)
        if len(items) > 4 and "hungry" in items:
            raise MemoryError
        answers = [self.obey(item) if isinstance(item, str) else item for item in items]
        return [Seen(each, os.getpid(), items) for each in answers] if tell else answers

    def postprocess(self, answer):
        time.sleep(0.25 if answer == "dawdle" else 0)
        return answer

    def obey(self, word):
        if word == "raise":
            raise RuntimeError("CUDA says no: é\ud800\n[PID]1")
        if word == "refuse":
            raise InvalidInput("not that: é\r\nX-Injected: 1")
        if word == "exit":
            sys.exit(3)
        if word == "die":
            os._exit(7)
        if word == "hang":
            self.wait_for_ever()
        return ANSWERS[word]() if word in ANSWERS else word

    def wait_for_ever(self):
        sum(iter(int, 1))  # In C, holding the GIL


def circular():
    answer = []
    answer.append(answer)
    return answer


ANSWERS = {
    "nan": lambda: float("nan"),
    "bytes": lambda: b"\xff",
    "surrogate": lambda: "\ud800",
    "circular": circular,
    "object": object,
    "huge": lambda: "0123456789" * 1_500_000,
}
