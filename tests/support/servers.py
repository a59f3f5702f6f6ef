"""Real servers in processes of their own."""

import json
import os
import re
import signal
import socket
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx
import psutil
from prometheus_client.parser import text_string_to_metric_families

REPO = Path(__file__).parents[2]
HOSTS = ("kserve", "torchserve")
SUREHAND = (sys.executable, "-m", "surehand")


def wait_for(condition, what, seconds=120):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.05)
    return result


def is_running(process):
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def at_once(function, arguments):
    """Call `function` on each argument, every call on a thread of its own."""
    with ThreadPoolExecutor(len(arguments)) as pool:
        return list(pool.map(function, arguments))


def surehand(*arguments, command=SUREHAND, cwd=None, env=None):
    """Run a command to its end. Its `stdout` holds both streams, in order."""
    return subprocess.run(
        [*command, *map(str, arguments)],
        cwd=cwd,
        env={**os.environ, **(env or {})},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=400,
    )


def pack(source, out, *flags, name="model", **how):
    result = surehand("pack", source, "--name", name, "--out", out, *flags, **how)
    assert result.returncode == 0, result.stdout
    return Path(out) / "model-store" / f"{name}.mar"


class Server:
    """A running process and the HTTP API that it serves."""

    v1_path = "/v1/models/{}:predict"

    def __init__(self, process, log_file):
        self.process = process
        self._log_file = log_file
        self.name = self.url = self.grpc_address = self.management_url = self.metrics_url = None
        self.grpc_management_address = None
        self.http = httpx.Client(
            timeout=300, trust_env=False, limits=httpx.Limits(max_connections=None)
        )

    @property
    def log(self):
        return self._log_file.read_text(errors="replace")

    def wait_for(self, condition, what):
        def checked():
            assert self.process.poll() is None, f"the server exited:\n{self.log}"
            with suppress(httpx.TransportError):
                return condition()

        try:
            return wait_for(checked, what, seconds=300)
        except AssertionError as error:
            raise AssertionError(f"{error}\n{self.log[-4000:]}") from None

    def descendants(self):
        return psutil.Process(self.process.pid).children(recursive=True)

    def get(self, path):
        return self.http.get(self.url + path)

    def metric(self, name, **labels):
        """The sum of the series that have these labels, or 0 if there are none yet."""
        text = self.http.get(self.metrics_url or f"{self.url}/metrics").text
        # TorchServe gives a counter and its samples one name, which the parser would change.
        families = text_string_to_metric_families(re.sub(r"(?m)^#.*\n", "", text))
        return sum(
            sample.value
            for family in families
            for sample in family.samples
            if sample.name == f"surehand_{name}" and labels.items() <= sample.labels.items()
        )

    def post(self, path, **request):
        """`{}` in the path stands for the model's name."""
        return self.http.post(self.url + path.format(self.name), **request)

    def v1(self, instances, **parameters):
        # httpx's own encoder refuses NaN and lone surrogates.
        body = json.dumps({"instances": instances, "parameters": parameters})
        headers = {"content-type": "application/json"}
        return self.post(self.v1_path, content=body, headers=headers)

    def predict(self, instances, **parameters):
        response = self.v1(instances, **parameters)
        assert response.status_code == 200, response.text
        return response.json()["predictions"]

    @contextmanager
    def stream(self, body, path="/predictions/{}"):
        """Ask for events. Yield the response, and an iterator of each event's JSON or "[DONE]"."""
        url, headers = self.url + path.format(self.name), {"accept": "text/event-stream"}
        with self.http.stream("POST", url, json=body, headers=headers) as response:
            lines = (line.removeprefix("data: ") for line in response.iter_lines() if line)
            yield response, (line if line == "[DONE]" else json.loads(line) for line in lines)


@contextmanager
def sending(server, content, length=None, head=""):
    """Sends a request and yields its open connection. A larger `length` leaves it unfinished."""
    host, port = server.url.removeprefix("http://").split(":")
    head = head or f"Content-Length: {length or len(content)}"
    with socket.create_connection((host, int(port)), timeout=60) as connection:
        start = f"POST /predictions/{server.name} HTTP/1.1\r\nHost: {host}\r\n{head}\r\n\r\n"
        connection.sendall(start.encode() + content)
        yield connection


@contextmanager
def running(command, cwd=None, env=None):
    """Start a process, and end it with everything that it started."""
    with tempfile.NamedTemporaryFile() as log:
        process = subprocess.Popen(
            list(map(str, command)),
            cwd=cwd,
            env={**os.environ, **(env or {})},
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
        server = Server(process, Path(log.name))
        try:
            yield server
        finally:
            server.http.close()
            family = server.descendants() if process.poll() is None else []
            process.send_signal(signal.SIGTERM)
            with suppress(subprocess.TimeoutExpired):
                process.wait(40)
            process.kill()
            process.wait()
            for member in family:
                with suppress(psutil.NoSuchProcess):
                    member.kill()


@contextmanager
def serve(source, *flags, host="kserve", command=SUREHAND, cwd=None, env=None):
    """`surehand serve` on a free port, once it is ready."""
    arguments = [*command, "serve", source, "--server", host, "--port", "0", *flags]
    with running(arguments, cwd, env) as server:
        pattern = r"(?s)Serving (\S+) at (\S+) .*gRPC at (\S+)\)\..*Press Ctrl-C"
        ready = server.wait_for(lambda: re.search(pattern, server.log), "the server to be ready")
        server.name, server.url, server.grpc_address = ready.groups()
        separate = re.search(r"The gRPC management API is at (\S+)\.", server.log)
        server.grpc_management_address = separate[1] if separate else server.grpc_address
        server.metrics_url = next(
            iter(re.findall(r"Metrics are at (\S+/metrics)", server.log)), None
        )
        yield server


@contextmanager
def stock_torchserve(store, name, properties, python=sys.executable, env=None, tokens=False):
    """TorchServe, started without surehand, with `properties` moved to free ports.

    With `tokens`, they are in `server.tokens`, and requests carry the one for management.
    """
    from surehand.cli.ports import free_ports

    inference, management, metrics, grpc, grpc_management = free_ports(5)
    moved = (
        f"\ninference_address=http://127.0.0.1:{inference}"
        f"\nmanagement_address=http://127.0.0.1:{management}"
        f"\nmetrics_address=http://127.0.0.1:{metrics}"
        f"\ngrpc_inference_port={grpc}\ngrpc_management_port={grpc_management}"
        f"\ndisable_token_authorization={str(not tokens).lower()}\ndisable_system_metrics=true\n"
    )
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        Path(folder, "config.properties").write_text(properties + moved)
        command = [python, "-m", "ts.model_server", "--start", "--foreground", "--ncs"]
        command += ["--ts-config", "config.properties", "--model-store", store]
        with running(command, folder, {"TEMP": folder, "TMPDIR": folder, **(env or {})}) as server:
            server.name, server.grpc_address = name, f"127.0.0.1:{grpc}"
            server.grpc_management_address = f"127.0.0.1:{grpc_management}"
            server.url = f"http://127.0.0.1:{inference}"
            server.management_url = f"http://127.0.0.1:{management}"
            server.metrics_url = f"http://127.0.0.1:{metrics}/metrics"
            if tokens:
                server.wait_for(lambda: server.get("/ping"), "the front end")
                server.tokens = json.loads(Path(folder, "key_file.json").read_text())
                server.http.headers["authorization"] = (
                    f"Bearer {server.tokens['management']['key']}"
                )
            server.wait_for(lambda: _all_ready(describe(server)), "TorchServe's workers")
            yield server


def describe(server):
    """What TorchServe's management API says of the model."""
    response = server.http.get(f"{server.management_url}/models/{server.name}")
    return response.json()[0] if response.status_code == 200 else {}


def _all_ready(description):
    workers = description.get("workers")
    return workers and all(worker["status"] == "READY" for worker in workers)


def plain_archive(handler, store, *flags, name="model", python=sys.executable):
    """An archive from `torch-model-archiver` alone."""
    store.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory() as private:
        archiver = Path(python).with_name("torch-model-archiver")
        arguments = ["--model-name", name, "--version", "1.0", "--handler", handler]
        result = surehand(
            *arguments, "--export-path", store, *flags, command=[archiver], env={"TMPDIR": private}
        )
    assert result.returncode == 0, result.stdout
    return store / f"{name}.mar"
