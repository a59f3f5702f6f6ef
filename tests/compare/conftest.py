"""Stand-ins for servers, and the command run in this process."""

import json
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple

import pytest

from surehand.cli import main as entry_point


class Seen(NamedTuple):
    method: str
    path: str
    headers: dict
    body: bytes


class Stub(ThreadingHTTPServer):
    """`answer` takes a POST's body, and gives a body or (status, body[, headers])."""

    def __init__(self, answer, pages):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.answer, self.pages, self.seen = answer, pages, []
        self.base = f"http://127.0.0.1:{self.server_port}"
        self.url = f"{self.base}/predictions/m"

    @property
    def posts(self):
        return [each for each in self.seen if each.method == "POST"]

    def handle_error(self, *_):
        """A client that gave up is no error."""


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        stub, body = self.server, self.rfile.read(int(self.headers.get("content-length", 0)))
        headers = {name.lower(): value for name, value in self.headers.items()}
        stub.seen.append(Seen(self.command, self.path, headers, body))
        reply = (
            stub.answer(body) if self.command == "POST" else stub.pages.get(self.path, (404, ""))
        )
        status, content, *more = reply if isinstance(reply, tuple) else (200, reply)
        content = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(status)
        for name, value in {"content-length": len(content), **dict(*more)}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(content)

    do_GET = do_POST

    def log_message(self, *_):
        pass


@pytest.fixture
def stub():
    started = []

    def start(answer=lambda body: body, pages=None):
        started.append(server := Stub(answer, pages or {}))
        threading.Thread(target=server.serve_forever, args=[0.005], daemon=True).start()
        return server

    yield start
    for server in started:
        server.shutdown()
        server.server_close()


class Result(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


@pytest.fixture
def compare(tmp_path, monkeypatch, capfd):
    """Runs `surehand compare`. `samples` is a path, or the lines of a file."""
    monkeypatch.setattr(entry_point, "stop_signals", list)
    monkeypatch.setattr(entry_point, "log_to_stderr", lambda: None)

    def run(old, new, *flags, samples=("a", "b", "c", "d")):
        if isinstance(samples, (list, tuple)):
            (tmp_path / "samples.txt").write_text("\n".join(samples))
            samples = tmp_path / "samples.txt"
        sides = (getattr(side, "url", side) for side in (old, new))
        arguments = ["surehand", "compare", *sides, "--samples", samples, *flags]
        monkeypatch.setattr(sys, "argv", list(map(str, arguments)))
        with pytest.raises(SystemExit) as ended:
            entry_point.main()
        result = Result(ended.value.code, *capfd.readouterr())
        assert "compare/run.py" not in result.err, result.err
        return result

    return run
