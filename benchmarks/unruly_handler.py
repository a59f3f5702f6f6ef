"""A model for fault runs. An item is "fate:token", and its answer is the token backwards.

Its `folder` option names a folder that it shares with the run. It appends what happens to `events`
there. The run asks for a fault that no input causes by making a file in `orders`.
"""

import ctypes
import os
import signal
import subprocess
import time
from contextlib import suppress
from pathlib import Path

from surehand import Handler

# A crash in a new worker's first call cannot be told from one that the input caused.
CALLS_BEFORE_ORDERS = 5


class BrokenForGood(Exception):
    pass


class Unruly(Handler):
    max_batch_size = 16
    examples = ["ok:warm"]

    def load(self, model_dir, device):
        print("Loading the model.")
        time.sleep(self.options.get("seconds_to_load", 0))
        self.folder = Path(self.options["folder"])
        self.orders = self.folder / "orders"
        self.orders.mkdir(exist_ok=True)
        self.calls, self.is_broken = 0, False
        self.relapses = self.take_order("relapse")
        child = subprocess.Popen(["sleep", "86400"])  # It must end with its worker.
        self.note("load", child.pid)

    def predict(self, items: list[str], fragile: bool = False) -> list[str]:
        print(f"Predicting {len(items)} items.")
        time.sleep(self.options.get("seconds_per_item", 0) * len(items))
        if items != self.examples:
            self.calls += 1
            self.obey_orders(len(items))
        fates, tokens = zip(*(item.split(":") for item in items))
        for fate, token in zip(fates, tokens):
            if fate in DEATHS:
                self.note(fate, token)
                DEATHS[fate]()
        if self.is_broken:
            raise BrokenForGood
        if fragile and len(items) > 8:
            self.note("size", len(items))
            os.abort()
        if "raise" in fates:
            raise RuntimeError("no")
        if "exhaust" in fates or ("bulky" in fates and len(items) > 4):
            bytearray(1 << 60)
        return [token[:20][::-1] for token in tokens]

    def obey_orders(self, size):
        if self.relapses and self.calls > 1 and size == 1:
            # This is often an item of the earlier crash, which now looks guilty.
            self.note("abort")
            os.abort()
        if self.is_broken or self.relapses or self.calls < CALLS_BEFORE_ORDERS:
            return
        if self.take_order("break"):
            self.note("break")
            self.is_broken = True
        elif self.take_order("abort"):
            self.note("abort")
            (self.orders / f"relapse-{os.getpid()}").touch()
            os.abort()

    def take_order(self, kind):
        """Only one worker can remove the file, so each order is obeyed once."""
        for name in os.listdir(self.orders):  # noqa: PTH208 (It is faster than `iterdir`.)
            if name.startswith(kind):
                with suppress(FileNotFoundError):
                    (self.orders / name).unlink()
                    return True
        return False

    def note(self, event, detail="-"):
        with (self.folder / "events").open("a") as file:
            print(event, os.getpid(), detail, file=file)


DEATHS = {
    "hang": lambda: sum(iter(int, 1)),  # In C, holding the GIL
    "segfault": lambda: ctypes.string_at(0),
    "exit": lambda: os._exit(3),
    "kill": lambda: os.kill(os.getpid(), signal.SIGKILL),  # As the kernel does without memory
}
