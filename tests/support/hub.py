"""A stand-in for Hugging Face on loopback, for the real huggingface_hub to talk to."""

import hashlib
import json
import re
import threading
from contextlib import contextmanager
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlsplit

TOKEN = "hf_letmein"
_ROUTES = (
    r"/api/models/(?P<id>[^/]+/[^/]+)(/(?P<kind>revision|tree)/(?P<revision>[^/]+))?",
    r"/(?P<id>[^/]+/[^/]+)/(?P<kind>resolve)/(?P<revision>[^/]+)/(?P<file>.+)",
)


@dataclass
class Repository:
    revisions: dict = field(default_factory=dict)
    """The commit and the files of each branch, tag and commit."""
    access: str = "public"


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repositories = {}
        self.sent = []
        """The names of the files that have been downloaded."""
        self.failing = {}
        """The status with which to answer for a file, or under "api" for a listing."""

    def push(self, model_id, files, revision="main", access="public"):
        """Publish a folder, or a dict of contents, and return the commit."""
        if not isinstance(files, dict):
            found = (path for path in Path(files).rglob("*") if path.is_file())
            files = {str(path.relative_to(files)): path.read_bytes() for path in found}
        files = {name: c if isinstance(c, bytes) else c.encode() for name, c in files.items()}
        commit = _hash(repr(sorted((name, _hash(c)) for name, c in files.items())).encode())
        repository = self.repositories.setdefault(model_id, Repository())
        repository.revisions |= dict.fromkeys((revision, commit), (commit, files))
        repository.access = access
        return commit

    def environment(self, home):
        return {
            "HF_ENDPOINT": self.url,
            "HF_HOME": str(home),
            "HF_HUB_CACHE": str(Path(home, "hub")),
            "HF_HUB_DISABLE_PROGRESS_BARS": "1",
            "HF_HUB_DISABLE_TELEMETRY": "1",
        }

    def stop(self):
        self.shutdown()
        self.server_close()


def _hash(content):
    return hashlib.sha1(content).hexdigest()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        path = urlsplit(self.path).path
        match = next(filter(None, (re.fullmatch(route, path) for route in _ROUTES)), None)
        if not match:
            return self._send(404)
        name = unquote(match.groupdict().get("file") or "")
        if status := self.server.failing.get(name or "api"):
            return self._send(status)
        repository = self.server.repositories.get(match["id"])
        has_token = self.headers.get("Authorization") == f"Bearer {TOKEN}"
        if not repository or (repository.access == "private" and not has_token):
            return self._send(401, {"X-Error-Code": "RepoNotFound"})
        if repository.access == "gated" and name and not has_token:  # Its listing is public.
            return self._send(401, {"X-Error-Code": "GatedRepo"})
        if not (found := repository.revisions.get(unquote(match["revision"] or "main"))):
            return self._send(404, {"X-Error-Code": "RevisionNotFound"})
        return self._answer(match, name, *found)

    do_HEAD = do_GET

    def _answer(self, match, name, commit, files):
        if match["kind"] == "tree":
            tree = [
                {"type": "file", "path": path, "size": len(content), "oid": _hash(content)}
                for path, content in files.items()
            ]
            return self._send(200, body=json.dumps(tree).encode())
        if not name:
            info = {"id": match["id"], "sha": commit, "siblings": [{"rfilename": n} for n in files]}
            return self._send(200, body=json.dumps(info).encode())
        if name not in files:
            return self._send(404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
        if self.command == "GET":
            self.server.sent.append(name)
        return self._send(200, {"X-Repo-Commit": commit, "ETag": _hash(files[name])}, files[name])

    def _send(self, status, headers=(), body=b""):
        self.send_response(status)
        for name, value in {**dict(headers), "Content-Length": len(body)}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


@contextmanager
def stand_in(home, monkeypatch):
    """A Hub that this process and its children use, with an empty cache in `home`."""
    from huggingface_hub import constants, file_download, hf_api

    hub = Hub()
    threading.Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
    for name, value in hub.environment(home).items():
        monkeypatch.setenv(name, value)
    monkeypatch.delenv("HF_TOKEN", raising=False)
    # huggingface_hub has read the variables already.
    template = hub.url + "/{repo_id}/resolve/{revision}/{filename}"
    monkeypatch.setattr(constants, "ENDPOINT", hub.url)
    monkeypatch.setattr(hf_api.api, "endpoint", hub.url)
    for module in (constants, file_download):  # Before 1.0, the second has its own copy.
        monkeypatch.setattr(module, "HUGGINGFACE_CO_URL_TEMPLATE", template, raising=False)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(Path(home, "hub")))
    monkeypatch.setattr(constants, "HF_TOKEN_PATH", str(Path(home, "token")))
    try:
        yield hub
    finally:
        hub.stop()
