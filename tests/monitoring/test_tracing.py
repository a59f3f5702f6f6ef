"""Spans from real servers, as they arrive at Rotel, a real OpenTelemetry collector."""

import json
import re
import secrets
import shlex
import signal
import socket
import subprocess
import sys
from types import SimpleNamespace

import grpc
import pytest

from support.probes import PROBE, infer_request
from support.servers import REPO, pack, running, serve, surehand, wait_for
from surehand.cli.ports import free_ports

ROTEL = REPO / ".venv-otlp/rotel/rotel-agent"
CALLER = "b7ad6b7169203331"
HANDLER = """
import random

import surehand


class Hooks(surehand.Handler):
    examples = ["warm"]
    max_batch_size = 2

    def load(self, model_dir, device):
        random.seed(0)

    async def preprocess(self, text: str):
        if text == "secret refused":
            raise surehand.InvalidInput(text)
        return (await surehand.call("inner", ["a"]))[0] if text == "call" else text

    def predict(self, texts):
        if "secret failed" in texts:
            raise RuntimeError(texts)
        return [repr(random.random()) if text == "draw" else text for text in texts]

    def postprocess(self, text):
        return text
"""


class Collector:
    """Reads the spans that Rotel prints."""

    def __init__(self, process, grpc_port, http_port):
        self.process = process
        self.urls = {
            "grpc": f"http://127.0.0.1:{grpc_port}",
            "http/protobuf": f"http://127.0.0.1:{http_port}",
        }

    def variables(self, service, protocol="grpc", **more):
        return {
            "OTEL_EXPORTER_OTLP_ENDPOINT": self.urls[protocol],
            "OTEL_EXPORTER_OTLP_PROTOCOL": protocol,
            "OTEL_SERVICE_NAME": service,
            "no_proxy": "127.0.0.1",
            **more,
        }

    def spans(self):
        for batch in self.process.log.split("ResourceSpans #")[1:]:
            resource, *spans = re.split(r"(?m)^Span #", batch)
            for text in spans:
                fields = dict(re.findall(r"(?m)^ *(\w[\w ]*?) *: (.*)$", text))
                yield SimpleNamespace(
                    trace=fields.get("Trace ID"),
                    id=fields.get("ID"),
                    parent=fields.get("Parent ID"),
                    name=fields.get("Name"),
                    kind=fields.get("Kind"),
                    start=int(fields.get("Start time", 0)),
                    end=int(fields.get("End time", 0)),
                    failed=fields.get("Status code") == "STATUS_CODE_ERROR",
                    attributes=attributes_in(text),
                    resource=attributes_in(resource),
                )

    def request(self, request_id):
        """Wait for a request's span, which is sent after its children."""

        def find():
            for span in self.spans():
                is_whole = span.kind == "SPAN_KIND_SERVER" and "surehand.code" in span.attributes
                if is_whole and span.attributes["surehand.request_id"] == request_id:
                    return span
            return None

        return wait_for(find, f"the span of {request_id}", 30)

    def answered(self, response):
        return self.request(response.headers["x-request-id"])

    def children(self, parent):
        found = [span for span in self.spans() if span.parent == parent.id]
        assert {span.trace for span in found} <= {parent.trace}
        return sorted(found, key=lambda span: span.start)


def attributes_in(text):
    found = re.findall(r"-> (\S+): (Str|Int)\((.*)\)", text)
    return {name: int(value) if kind == "Int" else value for name, kind, value in found}


def named(spans, name):
    return [span for span in spans if span.name == name]


def traceparent(trace, flags="01"):
    return {"traceparent": f"00-{trace}-{CALLER}-{flags}"}


def send(server, items, headers=None, model="outer"):
    return server.post(f"/v1/models/{model}:predict", json={"instances": items}, headers=headers)


def stop(server, seconds=60):
    server.process.send_signal(signal.SIGTERM)
    return server.process.wait(seconds)


@pytest.fixture(scope="module")
def collector():
    assert ROTEL.exists(), "run `make test-monitoring`, which installs the collector"
    ports = free_ports(2)
    command = [ROTEL, "start", "--exporter", "blackhole", "--batch-timeout", "10ms"]
    command += ["--debug-log", "traces", "--debug-log-verbosity", "detailed"]
    command += ["--otlp-grpc-endpoint", f"127.0.0.1:{ports[0]}"]
    command += ["--otlp-http-endpoint", f"127.0.0.1:{ports[1]}"]
    with running(command) as process:
        process.wait_for(lambda: process.http.get(f"http://127.0.0.1:{ports[1]}"), "Rotel")
        yield Collector(process, *ports)


@pytest.fixture(scope="module")
def store(collector, tmp_path_factory):
    folder = tmp_path_factory.mktemp("tracing")
    (folder / "hooks.py").write_text(HANDLER)
    variables = collector.variables("pack", OTEL_BSP_SCHEDULE_DELAY="1")
    for name in ("inner", "outer"):
        archive = pack(folder / "hooks.py", folder / "dist", name=name, env=variables)
    return archive.parent


@pytest.fixture(scope="module")
def server(collector, store):
    variables = collector.variables(
        "shared", OTEL_BSP_SCHEDULE_DELAY="20", OTEL_RESOURCE_ATTRIBUTES="team=search"
    )
    flags = ["--set", "log_format=json", "--set", "log_level=debug"]
    with serve(store, *flags, env=variables) as server:
        server.name = "outer"
        yield server


def test_a_request_continues_its_callers_trace(collector, server):
    trace = secrets.token_hex(16)
    response = send(server, ["a", "b", "c"], {**traceparent(trace), "x-request-id": "first"})
    request = collector.answered(response)
    assert (request.name, request.trace, request.parent) == ("request outer", trace, CALLER)
    assert request.attributes == {
        "surehand.model": "outer",
        "surehand.request_id": "first",
        "surehand.items": 3,
        "surehand.code": "ok",
    }
    assert (request.resource["service.name"], request.resource["team"]) == ("shared", "search")
    children = collector.children(request)
    (queue,), chunks = named(children, "queue"), named(children, "predict")
    assert (queue.start, queue.end) == (request.start, named(children, "preprocess")[0].start)
    sizes = [span.attributes["surehand.chunk_size"] for span in chunks]
    assert (sum(sizes), max(sizes) <= 2) == (3, True)
    for hook in ("preprocess", "postprocess"):
        assert sum(span.attributes["surehand.items"] for span in named(children, hook)) == 3
    assert all(request.start <= span.start <= span.end <= request.end for span in children)
    (line,) = [line for line in server.log.splitlines() if '"first"' in line]
    assert json.loads(line)["trace_id"] == trace


def test_neither_the_trial_nor_warm_up_nor_a_probe_exports_a_span(collector, server):
    assert server.get("/v2/health/ready").is_success
    collector.answered(send(server, ["a"]))
    spans = list(collector.spans())
    assert "pack" not in {span.resource["service.name"] for span in spans}
    logged = set(re.findall(r'"trace_id": "(\w+)"', server.log))
    assert {span.trace for span in spans if span.resource["service.name"] == "shared"} <= logged


def test_grpc_continues_its_callers_trace(collector, server):
    trace = secrets.token_hex(16)
    message = infer_request(server, "BYTES", [1], bytes_contents=[b"a"])
    with grpc.insecure_channel(server.grpc_address, [("grpc.enable_http_proxy", 0)]) as channel:
        call = channel.unary_unary("/inference.GRPCInferenceService/ModelInfer")
        call(message.SerializeToString(), metadata=list(traceparent(trace).items()))
    request = collector.request(message.id)
    assert (request.trace, request.parent) == (trace, CALLER)
    assert named(collector.children(request), "predict")


def test_a_call_to_another_model_is_a_child(collector, server):
    request = collector.answered(send(server, ["call"]))
    (call,) = named(collector.children(request), "call inner")
    assert call.attributes["surehand.code"] == "ok"
    names = {span.name for span in collector.children(call)}
    assert names == {"queue", "preprocess", "predict", "postprocess"}


def test_a_request_that_its_caller_did_not_sample_has_no_span(collector, server):
    trace = secrets.token_hex(16)
    unsampled = send(server, ["call"], traceparent(trace, "00"))
    assert unsampled.is_success
    collector.answered(send(server, ["a"]))
    assert trace not in collector.process.log + server.log
    assert unsampled.headers["x-request-id"] not in collector.process.log


@pytest.mark.parametrize(
    ("item", "hook", "code", "is_servers_fault"),
    [
        ("secret refused", "preprocess", "invalid_input", False),
        ("secret failed", "predict", "model_failed", True),
    ],
)
def test_a_failure_shows_its_code_and_no_text(
    collector, server, item, hook, code, is_servers_fault
):
    headers = {"authorization": "secret", "baggage": "user=secret"}
    request = collector.answered(send(server, [item], headers))
    assert (request.attributes["surehand.code"], request.failed) == (code, is_servers_fault)
    (failed,) = [span for span in collector.children(request) if span.failed]
    assert (failed.name, failed.attributes["error.type"]) == (hook, code)
    assert "secret" not in collector.process.log


@pytest.mark.parametrize(
    "headers",
    [
        {"traceparent": ""},
        {"traceparent": b"nonsense \xff"},
        {"traceparent": "nonsense" * 2000},
        traceparent("0" * 32),
        {"traceparent": "nonsense", "baggage": "nonsense, a=%,;"},
    ],
)
def test_a_malformed_traceparent_starts_a_new_trace(collector, server, headers):
    response = send(server, ["a"], headers)
    assert response.is_success
    assert not collector.answered(response).parent
    assert "nonsense" not in server.log


def test_a_malformed_tracestate_is_not_logged(collector, server):
    trace = secrets.token_hex(16)
    response = send(server, ["a"], {**traceparent(trace), "tracestate": "nonsense"})
    assert collector.answered(response).trace == trace
    assert "nonsense" not in server.log


def test_the_guides_commands_and_the_flush_at_a_stop(collector, tmp_path):
    page = (REPO / "docs/guides/tracing.md").read_text().replace("\\\n", "")
    page = page.replace("http://localhost:4317", collector.urls["grpc"])
    variables = dict(re.findall(r"(?m)^export (\w+)=(.*)", page))
    variables.update(OTEL_BSP_SCHEDULE_DELAY="600000", no_proxy="127.0.0.1")
    start, call = map(shlex.split, re.findall(r"(?m)^(?:surehand|curl) .*", page))
    (tmp_path / "model.py").write_text(PROBE.read_text())
    with serve(*start[2:], cwd=tmp_path, env=variables) as server:
        call = [each.replace("localhost:8080", server.url) for each in call]
        subprocess.run([*call, "-fs", "--noproxy", "*", "-H", "x-request-id: guide"], check=True)
        assert stop(server) == 0
    request = collector.request("guide")
    assert (request.name, request.trace) == ("request news", "0af7651916cd43dd8448eb211c80319c")


def test_on_torchserve_with_http_and_a_handler_that_seeds_random(collector, store):
    trace, variables = secrets.token_hex(16), collector.variables("java", "http/protobuf")
    with serve(store / "outer.mar", host="torchserve", env=variables) as server:
        assert send(server, ["a"]).is_success
        response = send(server, ["draw"], {"Traceparent": traceparent(trace)["traceparent"]})
        stop(server)
    assert response.json()["predictions"] == ["0.8444218515250481"]  # The first draw of seed 0
    request = collector.answered(response)
    assert (request.name, request.trace, request.parent) == ("request outer", trace, CALLER)
    names = {span.name for span in collector.children(request)}
    assert names == {"queue", "preprocess", "predict", "postprocess"}


@pytest.mark.parametrize("protocol", ["grpc", "http/protobuf"])
def test_a_receiver_that_never_answers_holds_up_no_request_and_no_stop(protocol):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        variables = {
            "OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{silent.getsockname()[1]}",
            "OTEL_EXPORTER_OTLP_PROTOCOL": protocol,
            "OTEL_EXPORTER_OTLP_HEADERS": "x-team=search",
            "OTEL_EXPORTER_OTLP_TIMEOUT": "600",
            "OTEL_BSP_SCHEDULE_DELAY": "1",
            "no_proxy": "127.0.0.1",
        }
        with serve(PROBE, env=variables) as server:
            assert server.predict([0]) == [0]
            silent.settimeout(30)
            with silent.accept()[0] as export:
                start = b"PRI * HTTP/2.0" if protocol == "grpc" else b"x-team: search"
                assert start in export.recv(10_000)
                assert [server.predict([each]) for each in range(20)] == [[n] for n in range(20)]
                assert stop(server, 25) == 0  # The SDK alone would wait for 30 seconds.


def run(code, variables):
    """Run code in a new process, in which `request(ID)` stands for a host's request."""
    start = """
import os, sys
from surehand.core.telemetry import RequestStats

def request(id):
    stats = RequestStats.begin(id, {})
    stats.end("model", None, lambda *_: None)
    return stats
"""
    result = surehand("-c", start + code, command=[sys.executable], env=variables)
    assert result.returncode == 0, result.stdout
    return result.stdout


@pytest.mark.parametrize(
    "variables",
    [
        {"OTEL_EXPORTER_OTLP_ENDPOINT": ""},
        {"OTEL_SDK_DISABLED": "TRUE"},
        {"OTEL_TRACES_EXPORTER": "none"},
    ],
)
def test_nothing_is_imported_unless_the_variables_ask(collector, variables):
    code = "print(request('a').spans, 'opentelemetry' in sys.modules)"
    assert run(code, collector.variables("off", **variables)) == "None False\n"


def test_the_sampler_is_the_sdks():
    variables = {"OTEL_TRACES_EXPORTER": "console", "OTEL_TRACES_SAMPLER": "traceidratio"}
    assert '"request model"' in run("request('a')", {**variables, "OTEL_TRACES_SAMPLER_ARG": "1"})
    assert run("request('a')", {**variables, "OTEL_TRACES_SAMPLER_ARG": "0"}) == ""


@pytest.mark.parametrize(
    ("before", "variables", "message"),
    [
        ("sys.modules['opentelemetry'] = None", {}, 'install surehand\'s "otel" extra'),
        ("", {"OTEL_EXPORTER_OTLP_PROTOCOL": "http"}, 'grpc or http/protobuf, not "http"'),
        ("", {"OTEL_TRACES_EXPORTER": "consol"}, 'Did you mean "console"?'),
        ("", {"OTEL_PROPAGATORS": "b4"}, "Propagator b4 not found"),
    ],
)
def test_a_fault_in_the_setup_is_named_once_and_fails_no_request(
    collector, before, variables, message
):
    code = f"{before}\nrequest('a'), request('b')"
    (line,) = run(code, collector.variables("fault", **variables)).splitlines()
    assert line.startswith("Tracing is off.")
    assert message in line


def test_the_global_provider_stays_the_users(collector):
    code = """
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider

request("before the user's provider")
trace.set_tracer_provider(own := TracerProvider())
request("after the user's provider")
print(trace.get_tracer_provider() is own)
"""
    assert run(code, collector.variables("global")) == "True\n"
    assert collector.request("after the user's provider").name == "request model"


@pytest.mark.parametrize("protocol", ["grpc", "http/protobuf"])
def test_a_forked_child_exports_its_own_spans(collector, protocol):
    code = f"""
request("parent {protocol}")
if child := os.fork():
    sys.exit(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
request("child {protocol}")
"""
    run(code, collector.variables("fork", protocol))
    traces = {collector.request(f"{each} {protocol}").trace for each in ("parent", "child")}
    assert len(traces) == 2
    assert collector.process.log.count(f"parent {protocol}") == 1
