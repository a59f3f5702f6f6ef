"""A model for fault runs. An item is "fate:token", and its answer is the token backwards."""

import ctypes
import os
import signal
import subprocess
import time
from pathlib import Path

from surehand import Handler


class Unruly(Handler):
    max_batch_size = 16
    examples = ["ok:warm"]

    def load(self, model_dir, device):
        child = subprocess.Popen(["sleep", "86400"])  # It must end with its worker.
        with Path(self.options["pids"]).open("a") as file:
            print(os.getpid(), child.pid, file=file)

    def predict(self, items: list[str]) -> list[str]:
        time.sleep(self.options.get("seconds_per_item", 0) * len(items))
        fates, tokens = zip(*(item.split(":") for item in items))
        if "raise" in fates:
            raise RuntimeError("no")
        if "exhaust" in fates or ("bulky" in fates and len(items) > 4):
            bytearray(1 << 60)
        if "hang" in fates:
            sum(iter(int, 1))  # In C, holding the GIL
        if "segfault" in fates:
            ctypes.string_at(0)
        if "exit" in fates:
            os._exit(3)
        if "kill" in fates:
            os.kill(os.getpid(), signal.SIGKILL)  # As the kernel does when memory runs out
        return [token[:20][::-1] for token in tokens]
