"""`serve` stops when it is told to, whatever its callers and the reader of its output do."""

import os
import re
import signal
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import grpc
import pytest

from support.probes import marks, probe
from support.projects import write_tree
from support.servers import HOSTS, SUREHAND, Server, sending, wait_for

pytestmark = pytest.mark.slow

TALKER = """
import sys, time
from pathlib import Path
from surehand import Handler

class Talker(Handler):
    def predict(self, items, pause: float = 0):
        print("predicting", flush=True)
        print("predicting", file=sys.stderr)
        Path(__file__).with_name("began").touch()
        time.sleep(pause)
        return items
"""


@contextmanager
def piped(folder, host):
    """A server that writes to a pipe, which has been read up to the end of its start."""
    handler = write_tree(folder, {"handler.py": TALKER}) / "handler.py"
    command = [*SUREHAND, "serve", handler, "--server", host, "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT) as process:
        server, text = Server(process, None), ""
        try:
            while "Press Ctrl-C" not in text:
                line = process.stdout.readline()
                assert line, text
                text += line.decode()
            server.name, server.url = re.search(r"Serving (\S+) at (\S+)", text).groups()
            yield server
        finally:
            server.http.close()
            process.kill()


@pytest.mark.parametrize("host", HOSTS)
def test_a_server_whose_reader_has_gone_answers_drains_and_exits(tmp_path, host):
    with piped(tmp_path, host) as server, ThreadPoolExecutor() as threads:
        server.process.stdout.close()
        call = threads.submit(server.predict, [1], pause=2)
        wait_for(lambda: (tmp_path / "began").exists() or call.done(), "the request to begin")
        server.process.send_signal(signal.SIGINT)
        assert (call.result(), server.process.wait(30)) == ([1], 0)


def test_signals_end_a_server_whose_reader_has_stopped_reading(tmp_path):
    with piped(tmp_path, "kserve") as server:
        pipe = os.open(f"/proc/{server.process.pid}/fd/1", os.O_WRONLY | os.O_NONBLOCK)
        with os.fdopen(pipe, "wb", buffering=0) as file:
            while file.write(b"x"):
                pass
        server.process.send_signal(signal.SIGINT)
        server.process.send_signal(signal.SIGTERM)
        assert server.process.wait(20) == 1


@pytest.mark.parametrize("host", HOSTS)
def test_a_second_signal_waits_for_no_caller(tmp_path, host):
    sent, release = threading.Event(), threading.Event()

    def late_message():
        sent.set()
        release.wait(60)
        yield b""

    slow = b'{"instances": [0], "parameters": {"pause": 500, "mark": "slow"}}'
    with (
        probe(tmp_path, host=host) as server,
        grpc.insecure_channel(server.grpc_address, [("grpc.enable_http_proxy", 0)]) as channel,
        sending(server, b'["huge"]') as unread,
    ):
        assert unread.recv(12) == b"HTTP/1.1 200"
        method = channel.stream_unary("/inference.GRPCInferenceService/ModelInfer")
        call = method.future(late_message())
        with sending(server, slow):
            server.wait_for(lambda: sent.is_set() and marks(server, "slow"), "the slow request")
            server.process.terminate()
            server.wait_for(lambda: "Stopping once" in server.log, "the first signal")
            server.process.terminate()
            assert server.process.wait(20) == (0 if host == "kserve" else 130)
        release.set()
        assert call.exception()
        assert "Traceback" not in server.log
