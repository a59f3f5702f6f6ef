"""Forks a child that predicts with the model in the given file, and prints what became of it."""

import os
import signal
import sys
import time

import keras
import numpy as np
import psutil

IDLE_SECONDS = 5


def fate(pid):
    """A slow child uses the processor. A deadlocked one sleeps, and uses none."""
    child, used, idle_since = psutil.Process(pid), 0.0, time.monotonic()
    while time.monotonic() - idle_since < IDLE_SECONDS:
        ended, status = os.waitpid(pid, os.WNOHANG)
        if ended:
            return "failed" if status else "answered"
        now_used = sum(child.cpu_times()[:2])
        if now_used > used + 0.1 or child.status() == psutil.STATUS_DISK_SLEEP:
            used, idle_since = now_used, time.monotonic()
        time.sleep(0.05)
    os.kill(pid, signal.SIGKILL)
    os.waitpid(pid, 0)
    return "hung"


def fork_and_predict(model):
    pid = os.fork()
    if not pid:
        signal.alarm(120)  # Whatever becomes of the parent.
        model = model or keras.saving.load_model(sys.argv[1])
        model.predict(np.zeros((1, *model.input_shape[1:])), verbose=0)
        os._exit(0)
    return fate(pid)


print("before loading:", fork_and_predict(None), flush=True)
print("after loading:", fork_and_predict(keras.saving.load_model(sys.argv[1])))
