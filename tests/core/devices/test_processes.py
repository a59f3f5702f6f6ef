"""Forks inside `predict`, and children that must end with their parent."""

import re
import signal
import subprocess
import sys

import psutil
import pytest

from support.servers import is_running, running, surehand, wait_for
from surehand.core.devices.processes import kill_on_stdin_close

PRELUDE = """
import multiprocessing, os, signal, sys, threading, time
from surehand import Handler, guarded
from surehand.testing import Client

def as_bare(work):
    return work()

def as_handler(work):
    class Forking(Handler):
        def predict(self, items):
            return [work()]
    return Client(Forking, device="cpu").predict([0])[0]

def as_guarded(work):
    @guarded
    class Classic:
        def initialize(self, context): ...
        def handle(self, data, context):
            return work()
    return Classic().handle([], None)
"""

PARALLEL_CHILD = """
import torch

def add_up(_):
    return torch.ones(1_000_000).sum().item()

def work():
    torch.set_num_threads(2)
    add_up(0)
    with multiprocessing.get_context("fork").Pool(1) as pool:
        try:
            return pool.map_async(add_up, [0]).get({patience})[0]
        except multiprocessing.TimeoutError:
            return "deadlock"

print(as_{kind}(work))
"""


def run(script):
    return surehand("-c", PRELUDE + script, command=[sys.executable]).stdout.split()[-1]


@pytest.mark.parametrize(
    ("kind", "patience", "outcome"),
    [("bare", 2, "deadlock"), ("handler", 100, "1000000.0"), ("guarded", 100, "1000000.0")],
)
def test_a_forked_child_can_use_torch(kind, patience, outcome):
    assert run(PARALLEL_CHILD.format(kind=kind, patience=patience)) == outcome


def test_a_forked_child_does_not_inherit_the_servers_sigterm_handler():
    script = """
signal.signal(signal.SIGTERM, lambda *_: None)

def work():
    if not os.fork():
        os.kill(os.getpid(), signal.SIGTERM)
        os._exit(0)
    return os.waitstatus_to_exitcode(os.wait()[1])

print(as_bare(work), as_handler(work), sep=",")
"""
    assert run(script) == "0,-15"


LINGERING_CHILD = """
def linger():
    if not os.fork():
        time.sleep(0.5)  # Longer than the thread that forked it lives.
        print("child", os.getpid(), flush=True)
        time.sleep(600)

def on_a_thread():
    thread = threading.Thread(target=linger)
    thread.start()
    thread.join()

as_{kind}({work})
time.sleep(600)
"""


@pytest.mark.parametrize(
    ("kind", "work"), [("handler", "linger"), ("handler", "on_a_thread"), ("guarded", "linger")]
)
def test_a_forked_child_lives_as_long_as_its_worker_and_no_longer(kind, work):
    script = PRELUDE + LINGERING_CHILD.format(kind=kind, work=work)
    with running([sys.executable, "-c", script]) as worker:
        found = worker.wait_for(lambda: re.search(r"child (\d+)", worker.log), "the child")
        child = psutil.Process(int(found[1]))
        try:
            worker.process.kill()
            wait_for(lambda: not is_running(child), "the child to end", seconds=20)
        finally:
            if is_running(child):
                child.kill()


def test_a_command_is_killed_when_its_standard_input_closes():
    command = kill_on_stdin_close(["sh", "-c", "echo started; sleep 30"])
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, start_new_session=True, **pipes) as process:
        assert process.stdout.readline() == b"started\n"
        assert process.poll() is None
        process.stdin.close()
        assert process.wait(20) == -signal.SIGKILL
