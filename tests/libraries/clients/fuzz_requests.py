"""An atheris harness: any request is answered or gets a 4xx, from its bytes to its answer's.

    .venv-clients/bin/python tests/libraries/clients/fuzz_requests.py CORPUS -max_total_time=300

An input's first three bytes choose the decoder, the headers and the handler.
"""

import base64
import gzip
import json
import logging
import random
import sys
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any, Literal, Optional, Union

import atheris
import numpy as np
import pydantic
from google.protobuf.message import DecodeError
from kserve.protocol.grpc import grpc_predict_v2_pb2 as pb
from numpy.typing import NDArray

with atheris.instrument_imports(include=["surehand"], enable_loader_override=False):
    from surehand import Handler
    from surehand.adapters.torchserve.wire import TorchServeRequest
    from surehand.core.errors import RequestError
    from surehand.core.protocol import decoding, long_json
    from surehand.core.protocol.bodies import URL_ENCODED
    from surehand.core.protocol.decoding import HttpRequest, WireFormat
    from surehand.core.protocol.messages import JSON, Part, error_response
    from surehand.core.protocol.v2 import ModelMetadata
    from surehand.core.schema.answers import to_jsonable
    from surehand.core.schema.raw import STRUCT_CODES
    from surehand.core.schema.signature import Signature
    from surehand.core.schema.text import parse_json
    from surehand.core.settings import Settings
    from surehand.server import grpc_codec
    from surehand.server.dialects import NativeDialect
    from surehand.server.forms import read_form


class Page(pydantic.BaseModel):
    a: str
    b: Optional[list[bytes]] = None


@dataclass
class Point:
    a: float
    b: tuple[int, Literal["a", 1]] = (0, 1)


def signature_for(annotation):
    def predict(self, items: list[annotation], k: float = 0, tags: Optional[list[str]] = None): ...

    return Signature(type("Echo", (Handler,), {"predict": predict}))


ANNOTATIONS = [Any, str, bytes, dict, int, list[float], np.ndarray, NDArray[np.uint8], Page, Point]
SIGNATURES = [signature_for(each) for each in [*ANNOTATIONS, Union[bool, str, dict[str, bytes]]]]
SETTINGS = Settings(max_items=50, max_body_bytes=100_000)
HEADERS = [
    {},
    {"content-type": JSON},
    {"content-type": "text/plain; charset=utf-16"},
    {"content-type": "application/octet-stream"},
    {"content-type": URL_ENCODED},
    {"content-type": URL_ENCODED + "; charset=shift_jis"},
    {"content-type": "multipart/form-data; boundary=b"},
    {"content-encoding": "gzip"},
    {"content-encoding": "deflate"},
    {"inference-header-content-length": "128"},
]


def over_rest(route, body, headers, model):
    part = Part(body, headers.get("content-type", ""))
    return decoding.decode(HttpRequest(route, read_form(part) or part, headers), model)


def as_long_json(body, headers, model):
    """The reader of long JSON must agree with the standard one."""
    text = body.decode(errors="replace")
    outcomes = []
    for parse in (parse_json, partial(long_json.parse_request, check=lambda *_: None)):
        try:
            outcomes.append(repr(parse(text)))
        except RequestError:
            outcomes.append(None)
    assert outcomes[0] == outcomes[1]
    return over_rest(WireFormat.V1_OR_V2, body, headers, model)


def from_row(fields, headers, model):
    """`fields` as TorchServe's worker hands them over, with `decode_input_request` on."""
    row = {name: bytearray(part.content) for name, part in fields.items()}
    for name, part in fields.items():
        with suppress(ValueError, RecursionError):
            if part.content_type == JSON:
                row[name] = json.loads(part.content.decode())
            elif part.content_type.startswith("text"):
                row[name] = part.content.decode()
    types = {name: {"content-type": part.content_type} for name, part in fields.items()}
    context = SimpleNamespace(request_ids={}, get_all_request_header=lambda _: {**types, **headers})
    return TorchServeRequest(row, context, 0).decode(model)


def over_torchserve(marks, body, headers, model):
    part = Part(body, headers.get("content-type", ""))
    return from_row(read_form(part) or {"body": part}, {**headers, **marks}, model)


def over_torchserve_predictions(body, headers, model):
    return from_row({"data": Part(body)}, {}, model)


def over_torchserve_model_infer(body, headers, model):
    request = pb.ModelInferRequest.FromString(body)
    inputs = []
    for each in request.inputs:
        field = grpc_codec._CONTENTS.get(each.datatype)
        data = {"data": list(getattr(each.contents, field))} if field else {}
        inputs.append(
            {"name": each.name, "datatype": each.datatype, "shape": [*each.shape], **data}
        )
    document = {"id": request.id, "inputs": inputs}
    text = json.dumps(document, default=lambda content: base64.b64encode(content).decode())
    return from_row({"body": Part(text.encode(), JSON)}, {}, model)


def over_grpc(body, headers, model):
    request = pb.ModelInferRequest.FromString(body)
    return NativeDialect().decode_grpc(grpc_codec.InferMessage(request), model)


HTTP_DECODERS = [
    *(
        partial(over_rest, route)
        for route in (WireFormat.PREDICTIONS, WireFormat.V1, WireFormat.V2)
    ),
    partial(over_torchserve, {"explain": "False", "url_path": "/predictions/m"}),
    partial(over_torchserve, {"explain": "False"}),
    over_torchserve_predictions,
]
DECODERS = [*HTTP_DECODERS, as_long_json, over_torchserve_model_infer, over_grpc]


def is_answered(data):
    """False if the request is refused with a 4xx. Any other failure is raised."""
    tables = (DECODERS, HEADERS, SIGNATURES)
    decode, headers, signature = (
        table[choice % len(table)] for table, choice in zip(tables, data.ljust(3))
    )
    try:
        call = decode(data[3:], headers, ModelMetadata("m", SETTINGS, signature.interface))
        signature.bind(call.parameters)
        answers = [to_jsonable(signature.validate_item(item)) for item in call.items]
        call.reply(answers)
    except DecodeError:
        return False  # gRPC itself refuses what is not protobuf.
    except RequestError as error:
        if not 400 <= error_response(error).status < 500:
            raise
        return False
    return True


def one_request(data):
    is_answered(data)


KEYS = ["a", "b", "b64", "k", "tags", "instances", "inputs", "outputs", "parameters", "id", "name"]
KEYS += ["shape", "data", "binary_data", "binary_data_size", "binary_data_output", "\ud800"]
KEYS += ["options", "stream", "use_cache", "image", "output-0"]
DATATYPES = [*STRUCT_CODES, "BF16", "BYTES"]
VALUES = [
    None,
    True,
    0,
    1,
    2,
    -1,
    0.5,
    2.0,
    256,
    2**62,
    2**63,
    10**400,
    1e300,
    float("nan"),
    float("inf"),
]
VALUES += ["", "aGk=", "[1]", '{"a": 1}', "+.", "predictions", [], {}, [[]], [1], [0, 1], *KEYS]


def changed(value, dice):
    """The JSON value with one part replaced, wrapped, added or taken out."""
    if value in DATATYPES:
        return dice.choice(DATATYPES)
    if not (value and isinstance(value, (list, dict))) or dice.random() < 0.05:
        return dice.choice([*VALUES, [value], [value, value], {dice.choice(KEYS): value}])
    key, roll = (
        dice.choice(range(len(value)) if type(value) is list else list(value)),
        dice.random(),
    )
    if roll < 0.05:
        del value[key]
    elif roll > 0.15:
        value[key] = changed(value[key], dice)
    elif type(value) is list:
        value.append(value[key])
    else:
        value[dice.choice(KEYS)] = dice.choice(VALUES)
    return value


def mutate(data, max_size, seed):
    """Changed bytes are seldom still JSON, so half the changes are to the values instead."""
    dice = random.Random(seed)
    if dice.random() < 0.5:
        with suppress(ValueError, RecursionError):
            body = json.dumps(changed(json.loads(data[3:]), dice)).encode()
            return (data[:2] + bytes([dice.randrange(len(SIGNATURES))]) + body)[:max_size]
    return atheris.Mutate(data, max_size)


def seeds():
    envelope = b'{"instances": [{"a": "aGk=", "b": [1, "a"]}], "parameters": {"k": "1"}}'
    tensor = {"name": "a", "shape": [1, 2], "datatype": "FP32"}
    texts = {"name": "b", "shape": [1], "datatype": "BYTES"}
    v2 = {"inputs": [{**tensor, "data": [1, 2.5]}, {**texts, "data": ["a"]}], "outputs": []}
    head = {"inputs": [{**texts, "parameters": {"binary_data_size": 5}}]}
    part = b'--b\r\nContent-Disposition: form-data; name="data"; filename="f"\r\n'
    field = b'--b\r\nContent-Disposition: form-data; name="k"\r\n'
    scalar = {"name": "a", "shape": [], "datatype": "BF16", "data": 1.5}
    for headers, body in [
        (0, b'["data:a/b;base64,aG\nk=", [[1, 2e3], [true, null]], {"b64": "aGk"}]'),
        (1, envelope),
        (1, json.dumps(v2).encode()),
        (1, json.dumps({"inputs": [{**tensor, "data": [[1, 2]]}]}).encode()),
        (1, b'{"inputs": "aGk=", "parameters": {"k": 1}, "options": {"use_cache": false}}'),
        (1, b'{"inputs": [{"data": "aGk="}, {"image": {"b64": "aGk="}}], "k": 1}'),
        (1, json.dumps({"inputs": [scalar], "outputs": [{"name": "output-0"}]}).encode()),
        (1, json.dumps({"inputs": [{**texts, "shape": [-1], "data": ["a"]}]}).encode()),
        (2, "é".encode("utf-16")),
        (3, envelope),
        (4, b"a=%5B1%5D&b=1"),
        (6, part + b"Content-Type: application/json\r\n\r\n[1]\r\n--b--\r\n"),
        (6, part.replace(b'"data"', b'"file"') + b"\r\na\r\n" + field + b"\r\n1\r\n--b--\r\n"),
        (7, gzip.compress(envelope, mtime=0)),
        (9, json.dumps(head).encode().ljust(128) + b"\x01\0\0\0a"),
    ]:
        for decoder in range(len(HTTP_DECODERS) + 1):
            for handler in (Any, bytes):
                yield bytes([decoder, headers, ANNOTATIONS.index(handler)]) + body
    for message in [
        {"inputs": [{**tensor, "contents": {"fp32_contents": [1, 2]}}]},
        {"inputs": [{**texts, "contents": {"bytes_contents": [b"[1]"]}}], "id": "1"},
        {"inputs": [tensor], "raw_input_contents": [bytes(8)], "outputs": [{"name": "a"}]},
        {"inputs": [{"name": "a", "datatype": "BF16"}], "raw_input_contents": [bytes(2)]},
        {"inputs": [texts], "raw_input_contents": [bytes(4)], "parameters": {"k": {}}},
    ]:
        for decoder in (over_torchserve_model_infer, over_grpc):
            body = pb.ModelInferRequest(**message).SerializeToString()
            yield bytes([DECODERS.index(decoder), 0, 0]) + body


if __name__ == "__main__":
    logging.disable()
    # So that inputs of a few hundred bytes cross the reader's windows.
    long_json._NARROWEST, long_json._WIDEST, long_json.LONG = 8, 32, 64
    answering = {seed[0] for seed in seeds() if is_answered(seed)}
    assert answering == set(range(len(DECODERS))), "a decoder refuses every seed"
    corpus = Path(sys.argv[1])
    corpus.mkdir(exist_ok=True)
    for number, seed in enumerate(seeds()):
        (corpus / f"seed-{number}").write_bytes(seed)
    atheris.Setup(sys.argv, one_request, custom_mutator=mutate)
    atheris.Fuzz()
