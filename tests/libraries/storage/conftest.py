"""SeaweedFS as S3, a web server with TLS, and a stand-in for Google's storage, on loopback."""

import json
import os
import ssl
import subprocess
import threading
from contextlib import suppress
from functools import partial
from http.server import BaseHTTPRequestHandler, SimpleHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

import boto3
import pytest
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError

from support.servers import REPO, running
from surehand.cli.ports import free_ports

KEY, SECRET = "tester", "not-for-logs"
_SERVICES = ("master", "volume", "filer", "s3")


@pytest.fixture(scope="session", autouse=True)
def _no_cloud(tmp_path_factory):
    """No client reads the developer's credentials, or asks a metadata service for some."""
    missing = str(tmp_path_factory.mktemp("home") / "missing")
    variables = {
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_SHARED_CREDENTIALS_FILE": missing,
        "AWS_CONFIG_FILE": missing,
        "AWS_ACCESS_KEY_ID": KEY,
        "AWS_SECRET_ACCESS_KEY": SECRET,
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_ENDPOINT_URL": "http://127.0.0.1:{}".format(*free_ports(1)),
        "NO_GCE_CHECK": "true",
        "GOOGLE_APPLICATION_CREDENTIALS": missing,
        "S3_MAX_ATTEMPTS": "0",
    }
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("AWS_")]:
            patch.delenv(name)
        for name, value in variables.items():
            patch.setenv(name, value)
        yield


@pytest.fixture(scope="session")
def upload(_no_cloud, tmp_path_factory):
    """Puts a dict of contents into the bucket called models."""
    folder = tmp_path_factory.mktemp("s3")
    user = {"name": KEY, "credentials": [{"accessKey": KEY, "secretKey": SECRET}]}
    (folder / "s3.json").write_text(json.dumps({"identities": [user | {"actions": ["Admin"]}]}))
    names = [f"{service}.port{kind}" for service in _SERVICES for kind in ("", ".grpc")]
    ports = dict(zip(names, free_ports(len(names))))
    command = [REPO / ".venv-s3/bin/weed", "server", "-s3", "-s3.config=s3.json", "-dir=."]
    command += ["-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-master.telemetry=false"]
    command += ["-master.volumeSizeLimitMB=16", "-s3.port.iceberg=0", "-volume.preStopSeconds=0"]
    command += [f"-{name}={port}" for name, port in ports.items()]
    with running(command, folder) as server, pytest.MonkeyPatch.context() as patch:
        patch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{ports['s3.port']}")
        client = boto3.client("s3", config=Config(retries={"max_attempts": 0}))

        def has_bucket():
            with suppress(BotoCoreError, ClientError):
                return client.create_bucket(Bucket="models")

        def upload(prefix, files):
            for name, content in files.items():
                client.put_object(Bucket="models", Key=f"{prefix}{name}", Body=content)

        server.wait_for(has_bucket, "SeaweedFS")
        yield upload
        server.process.kill()  # A clean stop takes many seconds.


class _Files(SimpleHTTPRequestHandler):
    def copyfile(self, source, target):
        """Send half of a file, and the rest when the test lets it go on."""
        content = source.read()
        target.write(content[: len(content) // 2])
        self.server.go_on.wait()
        if not self.server.cuts_short:
            with suppress(OSError):
                target.write(content[len(content) // 2 :])

    def log_message(self, *_):
        pass


@pytest.fixture(scope="session")
def certificate(tmp_path_factory):
    file = tmp_path_factory.mktemp("tls") / "server.pem"
    flags = "-x509 -newkey rsa:2048 -nodes -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    command = ["openssl", "req", *flags.split(), "-keyout", file, "-out", file.with_suffix(".crt")]
    subprocess.run(command, check=True, capture_output=True)
    return file.with_suffix(".crt"), file


@pytest.fixture
def web(certificate, tmp_path, monkeypatch):
    """An HTTPS server of the files in `web.folder`."""
    folder = tmp_path / "web"
    folder.mkdir()
    server = ThreadingHTTPServer(("127.0.0.1", 0), partial(_Files, directory=folder))
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(*certificate)
    server.socket = context.wrap_socket(server.socket, server_side=True)
    server.folder, server.url = folder, f"https://127.0.0.1:{server.server_port}"
    server.go_on, server.cuts_short = threading.Event(), False
    server.go_on.set()
    monkeypatch.setenv("REQUESTS_CA_BUNDLE", str(certificate[0]))
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    with server:
        yield server
        server.go_on.set()
        server.shutdown()


class _Bucket(BaseHTTPRequestHandler):
    """The two calls of Google Cloud Storage's JSON API that a download makes."""

    def do_GET(self):
        url, files = urlsplit(self.path), self.server.files
        if url.path.endswith("/o"):
            (prefix,) = parse_qs(url.query)["prefix"]
            items = [{"name": name} for name in files if name.startswith(prefix)]
            body = json.dumps({"items": items}).encode()
        else:
            body = files.get(unquote(url.path.partition("/o/")[2]))
        self.send_response(200 if body else 404)
        self.send_header("Content-Length", str(len(body or b"")))
        self.end_headers()
        self.wfile.write(body or b"")

    def log_message(self, *_):
        pass


@pytest.fixture
def google_files(monkeypatch):
    """The contents of every gs:// bucket. With an emulator, the client seeks no credentials."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Bucket) as server:
        server.files = {}
        monkeypatch.setenv("STORAGE_EMULATOR_HOST", f"http://127.0.0.1:{server.server_port}")
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server.files
        server.shutdown()
