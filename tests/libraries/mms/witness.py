"""A handler that records which process imports it and which process loads it."""

import multiprocessing
import os
import signal
import sys
import time
from pathlib import Path

from surehand import Handler


def note(event):
    with Path(os.environ["NOTES"], event).open("a") as file:
        file.write(f"{os.getpid()}\n")


def pool_ends():
    """A pool ends its children with SIGTERM, and then waits for them."""
    is_up = multiprocessing.Event()
    child = multiprocessing.Process(target=lambda: (is_up.set(), time.sleep(5)))
    child.start()
    is_up.wait()
    child.terminate()
    child.join()
    return child.exitcode == -signal.SIGTERM


note("imports")


class Witness(Handler):
    max_batch_size = 1

    def load(self, model_dir, device):
        note("loads")
        with multiprocessing.Pool(1) as pool:  # Its child is no worker, and must not load.
            pool.map(abs, [1])
        self.threads = int(os.environ.get("OMP_NUM_THREADS", os.cpu_count()))

    def predict(self, items):
        time.sleep(0.1)
        if "die" in items:
            os._exit(7)
        seen = {"pid": os.getpid(), "device": self.device, "threads": self.threads}
        return [{**seen, "pool_ends": pool_ends(), "code": sys.modules["surehand"].__file__}]
