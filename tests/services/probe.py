"""The probe: a handler that echoes its items, misbehaves on request, and records each load."""

import ctypes
import json
import multiprocessing
import os
import signal
import subprocess
import sys
import threading
import time
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace

from surehand import Handler, InvalidInput, Request, RequestError, Response, metrics

# It outlasts a second import of this file, and a forked child inherits it.
LOADS = vars(sys).setdefault("probe_loads", [])
COUNTED = metrics.Counter("probe_counted", "Items that asked to be counted.", ["word"])


@dataclass
class Seen:
    """A second class in the file, which TorchServe by itself refuses."""

    item: object
    pid: int
    chunk: list


class Refusal(RequestError):
    """Like `File`, this is a class that the front end could not unpickle."""

    code = "refused"


class File(Response):
    def __init__(self, content="", repeat=1, **others):
        super().__init__(content.encode("latin-1") * repeat, **others)


class Probe(Handler):
    max_batch_size = 16
    examples = ["warm"]

    def load(self, model_dir, device):
        LOADS.append(os.getpid())
        if "loads" in self.options:
            with Path(self.options["loads"]).open("a") as file:
                file.write(f"{os.getpid()}\n")
        while "gate" in self.options and not Path(self.options["gate"]).exists():
            time.sleep(0.02)
        if Path(self.options.get("sabotage", "/nowhere")).exists():
            raise OSError("the weights have gone")
        return {"lock": threading.Lock()}  # Like many models, it cannot be pickled.

    def preprocess(self, item, request: Request):
        if isinstance(item, str) and item == "die early":
            os._exit(7)
        if isinstance(item, str) and item == "request":
            return {"id": request.id, "headers": dict(request.headers)}
        return item

    def predict(
        self, items, requests: list[Request], pause: float = 0.0, tell: bool = False, mark: str = ""
    ):
        if mark:
            with Path(self.options["loads"]).with_name(mark).open("a") as file:
                file.write(f"{len(items)}\n")
        assert self.model["lock"].acquire(blocking=False), "the model was entered twice at once"
        try:
            time.sleep(pause)
        finally:
            self.model["lock"].release()
        if len(items) > 4 and "greedy" in items:
            os.kill(os.getpid(), signal.SIGKILL)
        if len(items) > 4 and "hungry" in items:
            raise MemoryError
        answers = [
            self.obey(item, request) if isinstance(item, str) else item
            for item, request in zip(items, requests, strict=True)
        ]
        answers = answers[1:] if "drop" in items else answers
        return [Seen(each, os.getpid(), items) for each in answers] if tell else answers

    def postprocess(self, answer):
        time.sleep(0.25 if answer == "dawdle" else 0)
        return answer

    def obey(self, word, request):
        verb, _, rest = word.partition(":")
        if verb == "status":
            raise Refusal("not for you", status=int(rest))
        if verb == "respond":
            return File(**json.loads(rest))
        if verb == "count":
            COUNTED.labels(word=rest).inc()
        if word == "user":
            return request.headers.get("X-User")
        if word == "raise":
            raise RuntimeError("CUDA says no: é\ud800\n[PID]1")
        if word == "refuse":
            raise InvalidInput("not that: é\r\nX-Injected: 1")
        if word == "exit":
            sys.exit(3)
        if word == "die":
            os._exit(7)
        if word == "segfault":
            ctypes.string_at(0)
        if word == "break cuda":
            break_cuda()
        if word == "hang unheard":
            signal.signal(signal.SIGALRM, signal.SIG_IGN)
        if word.startswith("hang"):
            self.wait_for_ever()
        return ANSWERS[word]() if word in ANSWERS else word

    def wait_for_ever(self):
        sum(iter(int, 1))  # In C, holding the GIL


def break_cuda():
    """Stands in for a GPU after a device-side assert."""

    def fail():
        raise RuntimeError("CUDA error: device-side assert triggered")

    cuda = SimpleNamespace(is_initialized=lambda: True, synchronize=fail)
    sys.modules["torch"] = SimpleNamespace(cuda=cuda)
    fail()


def use_a_pool():
    """As libraries do. Leaving the block sends SIGTERM to a busy child, and waits for it."""
    with multiprocessing.get_context("fork").Pool(2) as pool:
        pool.apply_async(time.sleep, [600])
        return pool.map(abs, [-1, -2])


def circular():
    answer = []
    answer.append(answer)
    return answer


ANSWERS = {
    "nan": lambda: float("nan"),
    "bytes": lambda: b"\xff",
    # `pack` would list an imported Pillow among the requirements, and Seldon's tests have none.
    "image": lambda: import_module("PIL.Image").new("RGB", (3, 2), (200, 100, 50)),
    "surrogate": lambda: "\ud800",
    "circular": circular,
    "object": object,
    "loads": lambda: LOADS,
    "thread": lambda: threading.current_thread().name,
    "fork": use_a_pool,
    "child": lambda: subprocess.Popen(["sleep", "600"]).pid,
    "orphan": lambda: subprocess.check_output("sleep 0.3 >&2 & echo $!", shell=True, text=True),
    "environment": lambda: dict(os.environ),
    "huge": lambda: "0123456789" * 1_500_000,
}
