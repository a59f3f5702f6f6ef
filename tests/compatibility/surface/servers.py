"""The routes, headers, gRPC methods and metrics of running servers."""

import json
import re
from contextlib import contextmanager

import grpc
from kserve.protocol.grpc import grpc_predict_v2_pb2 as pb
from prometheus_client.parser import text_string_to_metric_families

from support.servers import serve

from . import about, json_facts
from .commands import classic_archive

KEY = "a-key-for-the-tests"
TENSOR = {"name": "text", "shape": [2], "datatype": "BYTES"}
V1 = {"json": {"instances": ["a", "b"], "parameters": {"times": 2}}}
V2 = {"json": {"id": "7", "inputs": [{**TENSOR, "data": ["a", "b"]}]}}
TEXT = {"content": "a", "headers": {"content-type": "text/plain"}}
STABLE_KEYS = ("predictions", "code", "outputs", "label", "ready", "live", "status", "type")

# Each is a path, what is sent, and the request. N stands for the model's name.
INFERENCE = [
    ("/predictions/N", "text", TEXT),
    ("/predictions/N", "a list", {"json": ["a", "b"]}),
    ("/predictions/N", "an empty list", {"json": []}),
    ("/predictions/N", "instances", V1),
    ("/predictions/N", "an upload", {"files": {"data": ("a.txt", b"a")}}),
    ("/predictions/N", "a form", {"data": {"data": "a"}}),
    ("/predictions/N/1.0", "text", TEXT),
    ("/v1/models/N:predict", "instances", V1),
    ("/v2/models/N/infer", "tensors", V2),
    ("/predictions/N", "a wrong type", {"json": [None]}),
    ("/predictions/N", "too many items", {"json": ["a"] * 5}),
    ("/predictions/N", "two items that fit only alone", {"json": ["large"] * 2}),
    *(("/predictions/N", word, {"json": [word]}) for word in ("refuse", "raise", "huge")),
    ("/predictions/nobody", "text", TEXT),
]
BUILT_IN_POSTS = [
    ("/v2/models/N/versions/1.0/infer", "tensors", V2),
    ("/predictions/N/9.9", "text", TEXT),
    ("/v1/models/N:explain", "instances", V1),
    ("/v2/repository/models/N/load", "nothing", {}),
    ("/v2/repository/models/N/unload", "nothing", {}),
    ("/models", "nothing", {}),
    ("/ping", "nothing", {}),
]
BUILT_IN_GETS = [
    *("/", "/ping", "/v2", "/v2/health/live", "/v2/health/ready", "/v1/models", "/v2/models"),
    *("/v1/models/N", "/v2/models/N", "/v2/models/N/ready", "/v2/models/nobody/ready"),
    *("/models", "/models/N", "/models/N/1.0", "/models/N/all", "/models/nobody", "/nowhere"),
]
CLASSIC_POSTS = [
    *("/predictions/N", "/predictions/N/1.0", "/predictions/N/1.0/more", "/predictions/N/9.9"),
    *("/explanations/N", "/v1/models/N:predict", "/v1/models/N:explain", "/v2/models/N/infer"),
    *("/v2/models/N/explain", "/invocations?model_name=N", "/models/N/invoke", "/N/predict"),
    "/N/1.0/predict",
]


@contextmanager
def built_in_server(archive, folder):
    """The built-in server with an API key, serving `archive` and a classic archive."""
    classic_archive(folder / "classic.mar")
    (folder / archive.name).symlink_to(archive)
    with serve(folder, env={"SUREHAND_API_KEY": KEY}) as server:
        server.name = archive.stem
        server.http.headers["authorization"] = f"Bearer {KEY}"
        yield server


def built_in_facts(server):
    name = server.name
    for path, what, request in INFERENCE + BUILT_IN_POSTS:
        yield from about(f"POST {path}, {what}", _http_facts(server, name, "POST", path, request))
    for path in BUILT_IN_GETS:
        yield from about(f"GET {path}", _http_facts(server, name, "GET", path))
    for path in CLASSIC_POSTS:
        yield from about(f"classic POST {path}", _http_facts(server, "classic", "POST", path, TEXT))
    described = _http_facts(server, "classic", "GET", "/models/N?customized=true")
    yield from about("classic GET /models/N?customized=true", described)
    yield from about("GET /openapi.json", server.get("/openapi.json").json()["paths"])

    def send(**headers):
        return server.post("/predictions/{}", json=["a"], headers=headers)

    headers = send(**{"x-request-id": "mine"}).headers
    yield f"x-request-id: mine comes back as {headers['x-request-id']}"
    yield from about("server-timing", re.findall(r"(\w+);dur=", headers["server-timing"]))
    refused = send(authorization="")
    yield f"with no key: status {refused.status_code}, code {refused.json()['code']}"
    yield f"with X-API-Key: status {send(authorization='', **{'x-api-key': KEY}).status_code}"
    for path in ("/ping", "/metrics", "/v2/health/live", "/v2/health/ready", "/v1/models"):
        status = server.http.get(server.url + path, headers={"authorization": ""}).status_code
        yield f"with no key: GET {path} has status {status}"
    yield from _built_in_grpc_facts(server)
    # The crash comes last, because the model is not ready until its worker is replaced.
    crashed = _http_facts(server, name, "POST", "/predictions/N", {"json": ["crash"]})
    yield from about("POST /predictions/N, crash", crashed)
    yield from _metric_facts(server, name, f"{server.url}/metrics", with_types=True)


def torchserve_facts(server, name):
    for path, what, request in INFERENCE:
        yield from about(f"POST {path}, {what}", _http_facts(server, name, "POST", path, request))
    described = server.http.get(f"{server.management_url}/models/{name}?customized=true").json()
    yield f"customizedMetadata: loaded = {described[0]['customizedMetadata']['loaded']}"

    service = "/org.pytorch.serve.grpc"
    reply, _ = _grpc(
        server, f"{service}.openinference.GRPCInferenceService/ModelInfer", _infer(name)
    )
    yield from about("gRPC ModelInfer", _output_facts(reply))
    # TorchServe's wheel has no classes for this message: a name, and a map of inputs.
    request = _field(1, name.encode()) + _field(3, _field(1, b"data") + _field(2, b'["a"]'))
    reply, _ = _grpc(server, f"{service}.inference.InferenceAPIsService/Predictions", request)
    yield f"gRPC Predictions: {json.loads(reply[reply.index(b'[') :])}"

    # Metrics arrive late. This code is the last new one that the requests above bring.
    server.wait_for(
        lambda: server.metric("requests_total", model=name, code="out_of_memory"), "the metrics"
    )
    yield from sorted(_metric_facts(server, name, server.metrics_url, with_types=False))


def _http_facts(server, name, method, path, request=None):
    response = server.http.request(method, server.url + path.replace("N", name), **request or {})
    kind = response.headers.get("content-type", "nothing").partition(";")[0]
    present = [each for each in ("x-request-id", "server-timing") if each in response.headers]
    yield f"status {response.status_code} with {kind}"
    if present:
        yield f"headers {', '.join(present)}"
    is_answer = response.is_success and method == "POST"
    if is_answer and not response.text.startswith("{"):
        yield f"body {response.text}"
    else:
        # A model's metadata has "outputs" too, which may come to say more.
        stable = [key for key in STABLE_KEYS if key != "outputs" or method == "POST"]
        yield from json_facts(response.json(), stable)


def _built_in_grpc_facts(server):
    name, key = server.name, [("x-api-key", KEY)]
    calls = [
        ("ServerLive", "", pb.ServerLiveRequest(), []),
        ("ServerReady", "", pb.ServerReadyRequest(), []),
        ("ModelReady", "", pb.ModelReadyRequest(name=name), []),
        ("ServerMetadata", "", pb.ServerMetadataRequest(), key),
        ("ModelMetadata", "", pb.ModelMetadataRequest(name=name), key),
        ("RepositoryModelUnload", "", pb.RepositoryModelUnloadRequest(model_name=name), key),
        ("ModelInfer", "", _infer(name), key),
        ("ModelInfer", " with no key", _infer(name), []),
        ("ModelInfer", " for no model", _infer("nobody"), key),
        ("ModelInfer", " of too many items", _infer(name, ["a"] * 5), key),
        *(("ModelInfer", f" of {word}", _infer(name, [word]), key) for word in ("refuse", "raise")),
    ]
    for method, what, request, metadata in calls:
        subject = f"gRPC {method}{what}"
        try:
            reply, call = _grpc(
                server, f"/inference.GRPCInferenceService/{method}", request, metadata
            )
        except grpc.RpcError as error:
            yield f"{subject}: {error.code().name}, code {json.loads(error.details())['code']}"
            continue
        fields = getattr(pb, f"{method}Response").FromString(reply).ListFields()
        yield from (f"{subject}: sets {field.name}" for field, _ in fields)
        if method == "ModelInfer":
            yield from about(subject, _output_facts(reply))
            yield from (f"{subject}: trailer {each}" for each, _ in call.trailing_metadata())


def _infer(name, texts=("a", "b")):
    contents = {"bytes_contents": [text.encode() for text in texts]}
    tensor = {**TENSOR, "shape": [len(texts)], "contents": contents}
    return pb.ModelInferRequest(model_name=name, id="7", inputs=[tensor])


def _output_facts(reply):
    for output in pb.ModelInferResponse.FromString(reply).outputs:
        values = list(output.contents.bytes_contents)
        yield f"output {output.name}, {output.datatype} {list(output.shape)}, holds {values}"


def _field(number, content):
    return bytes([number << 3 | 2, len(content)]) + content


def _grpc(server, method, request, metadata=()):
    content = request if isinstance(request, bytes) else request.SerializeToString()
    with grpc.insecure_channel(server.grpc_address, [("grpc.enable_http_proxy", 0)]) as channel:
        return channel.unary_unary(method).with_call(content, timeout=60, metadata=metadata)


def _metric_facts(server, name, url, with_types):
    text = server.http.get(url).text
    # TorchServe gives a counter and its samples one name, which the parser would change.
    text = text if with_types else re.sub(r"(?m)^#.*\n", "", text)
    for family in text_string_to_metric_families(text):
        for sample in family.samples:
            is_ours = sample.name.startswith("surehand_") and not sample.name.endswith("_created")
            if is_ours and sample.labels["model"] == name:
                labels = [
                    key if key in ("model", "le", "Hostname") else f"{key}={value}"
                    for key, value in sorted(sample.labels.items())
                ]
                kind = f" of a {family.type}" if with_types else ""
                yield f"metric {sample.name}{{{', '.join(labels)}}}{kind}"
