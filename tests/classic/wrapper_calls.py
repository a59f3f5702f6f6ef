"""Calls to a service on KServe's TorchServe runtime, whose model is handlers/wrapped.py.

wrapper_answers.jsonl has what that runtime's wrapper answered to each, in front of TorchServe 0.12.
It was the wrapper of the image pytorch/torchserve-kfs:0.12.0, on kserve 0.13.0 and Python 3.9, with
the `protocolVersion` that each table here is named for.
"""

import json
import re
import struct

import grpc
from google.protobuf.json_format import MessageToDict
from kserve.protocol.grpc import grpc_predict_v2_pb2 as pb
from kserve.protocol.grpc.grpc_predict_v2_pb2_grpc import GRPCInferenceServiceStub

from classic.answers import send
from classic.calls import FORM, JSON, NUMBERS, Call, as_json, get
from classic.stores import MAX_BYTES

# The archive is called inner, so the answers show which of its two names they give.
_MODEL = {"defaultVersion": True, "marName": "inner.mar", "minWorkers": 1, "maxWorkers": 1}
_MODEL |= {"batchSize": 1, "maxBatchDelay": 10, "responseTimeout": 60}
_SNAPSHOT = {"name": "startup.cfg", "modelCount": 1, "models": {"wrapped": {"1.0": _MODEL}}}
PROPERTIES = (
    f"enable_envvars_config=true\nmax_request_size={MAX_BYTES}\n"
    f"model_snapshot={json.dumps(_SNAPSHOT)}\n"
)
PREDICT, EXPLAIN = "/v1/models/wrapped:predict", "/v1/models/wrapped:explain"
INFER = "/v2/models/wrapped/infer"
ONE = b'{"instances": [1]}'
TENSORS = json.dumps({"id": "mine", "inputs": [NUMBERS]}).encode()
EVENT = {
    "specversion": "1.0",
    "id": "1",
    "source": "s",
    "type": "t",
    "time": "2024-01-01T00:00:00Z",
}
EVENT_HEADERS = tuple((f"ce-{name}", value) for name, value in EVENT.items())
# TorchServe takes seconds to replace a dead worker, so that order comes last.
ORDERS = [
    *("raise", "memory", "refuse 400", "refuse 413", "refuse 503", "status 202", "status 404"),
    *("status 204", "status 302"),
    *("type text/plain", "nan", "huge", "set", "café", "no list", "die"),
]


def v1(*instances, path=PREDICT, **how):
    return as_json(path, {"instances": instances}, **how)


def v2(*inputs, headers=(), **more):
    return as_json(INFER, {"id": "mine", "inputs": inputs, **more}, headers=headers)


def words(*texts):
    return {"name": "words", "shape": [len(texts)], "datatype": "BYTES", "data": texts}


def without(key):
    return {name: value for name, value in NUMBERS.items() if name != key}


def infer(*inputs, **more):
    fields = {"model_name": "wrapped", "id": "mine", "inputs": inputs, **more}
    return "ModelInfer", pb.ModelInferRequest(**fields)


def tensor(datatype, shape, **contents):
    return {"name": "x", "datatype": datatype, "shape": shape, "contents": contents or None}


V1 = {
    "root": get("/"),
    "models": get("/v1/models"),
    "ready": get("/v1/models/wrapped"),
    "unknown model's readiness": get("/v1/models/other"),
    "unknown route": get("/nothing"),
    "instances": v1(1, 2.5, "two", {"three": [3]}, {"b64": "AP8="}),
    "no instances": v1(),
    "instances missing": as_json(PREDICT, {"other": 1}),
    "instances that are text": as_json(PREDICT, {"instances": "abc"}),
    "instances that are an object": as_json(PREDICT, {"instances": {"a": 1}}),
    "instances that are null": as_json(PREDICT, {"instances": None}),
    "a bare list": as_json(PREDICT, [1]),
    "unknown model": v1(1, path="/v1/models/other:predict"),
    "unknown verb": v1(1, path="/v1/models/wrapped:guess"),
    "broken JSON": Call(PREDICT, b"{", JSON),
    "no body": Call(PREDICT),
    "NaN": Call(PREDICT, b'{"instances": [NaN]}', JSON),
    "a byte order mark": Call(PREDICT, b"\xef\xbb\xbf" + ONE, JSON),
    "Latin-1": Call(PREDICT, '{"instances": ["é"]}'.encode("latin-1"), JSON),
    "no content type": Call(PREDICT, ONE),
    "JSON-LD": Call(PREDICT, ONE, "application/ld+json"),
    "a charset": Call(PREDICT, ONE, f"{JSON}; charset=utf-8"),
    "curl's content type": Call(PREDICT, ONE, FORM),
    "plain text": Call(PREDICT, ONE, "text/plain"),
    "chunks": Call(PREDICT, [ONE[:5], ONE[5:]], JSON),
    "too large": v1("x" * MAX_BYTES),
    "PUT": v1(1, method="PUT"),
    "a structured event": Call(
        PREDICT,
        json.dumps({**EVENT, "data": {"instances": [1]}}).encode(),
        "application/cloudevents+json",
    ),
    "a structured event as plain JSON": as_json(PREDICT, {**EVENT, "data": {"instances": [1]}}),
    "a binary event": v1(1, headers=EVENT_HEADERS),
    "a binary event of broken JSON": Call(PREDICT, b"{", JSON, headers=EVENT_HEADERS),
    "the content type that the handler sees": Call(
        PREDICT, b'{"instances": ["header Content-Type"]}'
    ),
    "a request id": v1("header x-request-id", headers=(("X-Request-Id", "mine"),)),
    "a trace id": v1("header x-b3-traceid", headers=(("X-B3-TraceId", "abc"),)),
    "a header of the caller's": v1("header x-own", headers=(("x-own", "mine"),)),
    "explanation": v1(1, "header explain", path=EXPLAIN),
    "explanation of broken JSON": Call(EXPLAIN, b"{", JSON),
    "explanation that fails": v1("raise", path=EXPLAIN),
    "explanation by an unknown model": v1(1, path="/v1/models/other:explain"),
    **{order: v1(order) for order in ORDERS},
}
V2 = {
    "server": get("/v2"),
    "live": get("/v2/health/live"),
    "server ready": get("/v2/health/ready"),
    "models": get("/v2/models"),
    "metadata": get("/v2/models/wrapped"),
    "ready": get("/v2/models/wrapped/ready"),
    "unknown model's metadata": get("/v2/models/other"),
    "unknown model's readiness": get("/v2/models/other/ready"),
    "a version's metadata": get("/v2/models/wrapped/versions/1.0"),
    "tensors": v2(NUMBERS, words("one", "two")),
    "nested data": v2({**NUMBERS, "data": [[1, 2], [3, 4]]}),
    "no id": as_json(INFER, {"inputs": [NUMBERS]}),
    "an id that is a number": v2(NUMBERS, id=1),
    "parameters and outputs": v2(NUMBERS, parameters={"a": 1}, outputs=[{"name": "y"}]),
    "a parameter that is a list": v2(NUMBERS, parameters={"a": [1]}),
    "no inputs": v2(),
    "inputs missing": as_json(INFER, {"instances": [1]}),
    **{f"{key} missing": v2(without(key)) for key in NUMBERS},
    "data that is text": v2({**words("one"), "data": "one"}),
    "a shape of text": v2({**NUMBERS, "shape": ["2", "2"]}),
    "the wrong shape": v2({**NUMBERS, "shape": [3]}),
    "an unknown datatype": v2({**NUMBERS, "datatype": "FLOAT"}),
    "a bare list": as_json(INFER, [1]),
    "unknown model": Call("/v2/models/other/infer", TENSORS, JSON),
    "a version": Call("/v2/models/wrapped/versions/1.0/infer", TENSORS, JSON),
    "explanation": Call("/v2/models/wrapped/explain", TENSORS, JSON),
    "broken JSON": Call(INFER, b"{", JSON),
    "no body": Call(INFER),
    "NaN": v2({**NUMBERS, "data": [1, 2, 3, float("nan")]}),
    "a byte order mark": Call(INFER, b"\xef\xbb\xbf" + TENSORS, JSON),
    "UTF-16": Call(INFER, TENSORS.decode().encode("utf-16"), JSON),
    "Latin-1": Call(INFER, b'{"id": "\xe9"}', JSON),
    "no content type": Call(INFER, TENSORS),
    "a charset": Call(INFER, TENSORS, f"{JSON}; charset=utf-8"),
    "curl's content type": Call(INFER, TENSORS, FORM),
    "a binary event": v2(NUMBERS, headers=EVENT_HEADERS),
    "a request id": v2(words("header x-request-id"), headers=(("X-Request-Id", "mine"),)),
    **{order: v2(words(order)) for order in ORDERS},
}
GRPC_V2 = {
    "live": ("ServerLive", pb.ServerLiveRequest()),
    "server ready": ("ServerReady", pb.ServerReadyRequest()),
    "ready": ("ModelReady", pb.ModelReadyRequest(name="wrapped")),
    "metadata": ("ModelMetadata", pb.ModelMetadataRequest(name="wrapped")),
    "unknown model's readiness": ("ModelReady", pb.ModelReadyRequest(name="other")),
    "floats": infer(tensor("FP32", [2, 2], fp32_contents=[1, 2, 3, 4.5])),
    "integers": infer(tensor("INT32", [2], int_contents=[1, -2])),
    "booleans": infer(tensor("BOOL", [2], bool_contents=[True, False])),
    "a file": infer(tensor("BYTES", [-1], bytes_contents=[b"\x89PNG"])),
    "two files": infer(tensor("BYTES", [2], bytes_contents=[b"a", b"b"])),
    "no id": infer(tensor("INT32", [1], int_contents=[1]), id=""),
    "a version": infer(tensor("INT32", [1], int_contents=[1]), model_version="7"),
    "raw contents": infer(tensor("INT32", [1]), raw_input_contents=[struct.pack("<i", 7)]),
    "the wrong shape": infer(tensor("INT32", [3], int_contents=[1])),
    "unknown model": infer(tensor("INT32", [1], int_contents=[1]), model_name="other"),
}
CALLS = {
    f"{protocol}: {name}": call
    for protocol, calls in {"v1": V1, "v2": V2, "grpc-v2": GRPC_V2}.items()
    for name, call in calls.items()
}

_UUID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")
_TIME = re.compile(r"\d{4}-\d\d-\d\dT[\d:.]+\+00:00")
_ADDRESS = re.compile(r"127\.0\.0\.1:\d+")
_HEADERS = ("content-type", "x-own", "ce-specversion", "ce-id", "ce-source", "ce-type", "ce-time")


def observe(server, call):
    """Return the status, the headers that matter and the body. What varies is masked."""
    if isinstance(call, Call):
        answer = send(server, call)
        headers = {name: answer.headers[name] for name in _HEADERS if name in answer.headers}
        seen = answer.status, headers, json.loads(answer.body)
    else:
        seen = _observe_grpc(server, *call)
    return json.loads(_ADDRESS.sub("HOST", _TIME.sub("TIME", _UUID.sub("UUID", json.dumps(seen)))))


def _observe_grpc(server, method, message):
    with grpc.insecure_channel(server.grpc_address, [("grpc.enable_http_proxy", 0)]) as channel:
        try:
            answer = getattr(GRPCInferenceServiceStub(channel), method)(message, timeout=60)
        except grpc.RpcError as error:
            return error.code().name, {}, error.details()
    return "OK", {}, MessageToDict(answer, preserving_proto_field_name=True)
