"""Decodes one of the worst bodies under caps on memory and processor time, and prints the outcome.

The body is near max_body_bytes. Building what it asks for would take gigabytes.
"""

import gzip
import json
import resource
import sys

from surehand.core.errors import RequestError
from surehand.core.protocol.bodies import URL_ENCODED
from surehand.core.protocol.decoding import HttpRequest, WireFormat, decode
from surehand.core.protocol.messages import Part
from surehand.core.protocol.v2 import ModelMetadata
from surehand.core.schema.signature import Interface
from surehand.core.settings import Settings
from surehand.server.forms import read_form

MEMORY_BYTES, SECONDS = 500_000_000, 20
SIZE = 99_000_000
GZIP = {"content-encoding": "gzip"}


def repeated(start, unit, end=b"0]]", size=SIZE):
    return b"".join([start, unit * (size // len(unit)), end])


def one(content, headers=None):
    return WireFormat.PREDICTIONS, content, headers or {}


def v2(content):
    return WireFormat.V2, content, {}


def binary(count, shape, datatype, size):
    tensor = {"shape": shape, "datatype": datatype, "parameters": {"binary_data_size": size}}
    head = json.dumps({"inputs": [{"name": str(n), **tensor} for n in range(count)]}).encode()
    return (
        WireFormat.V2,
        head + bytes(count * size),
        {"inference-header-content-length": str(len(head))},
    )


def many_keys():
    piece = b"".join(b'"#%x":0,' % n for n in range(8000))
    return b"".join(piece.replace(b"#", b"%x." % n) for n in range(900))


BODIES = {
    "lists": lambda: one(repeated(b"[[", b"[],")),
    "objects": lambda: one(repeated(b"[[", b"{},")),
    "items": lambda: one(repeated(b"[", b"0.5,", b"0]")),
    "nesting": lambda: one(b"[" * 4_000_000),
    "late nesting": lambda: one(repeated(b"[[" + b"0," * 99_000 + b"[" * 99, b"0.5,")),
    "lists in a form": lambda: one(
        repeated(b'data={"instances":[[', b"[],", size=SIZE // 2), {"content-type": URL_ENCODED}
    ),
    "escapes in a form": lambda: one(
        repeated(b"data=", b"%41", b"", SIZE // 4), {"content-type": URL_ENCODED}
    ),
    "inflated": lambda: one(gzip.compress(bytes(10_000_000)) * 5000, GZIP),
    "members": lambda: one(repeated(b"", gzip.compress(b""), b""), GZIP),
    "data": lambda: v2(repeated(b'{"inputs":[{"name":"x","shape":[1],"data":[', b"0.5,", b"0]}]}")),
    "shape": lambda: v2(repeated(b'{"inputs":[{"shape":[', b"999,", b"1]}]}")),
    "inputs": lambda: v2(repeated(b'{"inputs":[', b'{"name":"%b"},' % (b"x" * 20), b"0]}")),
    "outputs": lambda: v2(repeated(b'{"outputs":[', b'{"name":"%b"},' % (b"x" * 20), b"0]}")),
    "parameters": lambda: v2(b'{"parameters":{%b"":0}}' % many_keys()),
    "rows": lambda: binary(900, [100_000], "UINT8", 100_000),
    "empty rows": lambda: binary(9000, [1, 9000, 0], "UINT8", 0),
    "elements": lambda: binary(1, [1, SIZE // 4], "BYTES", SIZE),
}

if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_AS, (MEMORY_BYTES, MEMORY_BYTES))
    resource.setrlimit(resource.RLIMIT_CPU, (SECONDS, SECONDS))
    route, content, headers = BODIES[sys.argv[1]]()
    body = Part(content, headers.get("content-type", "application/json"))
    model = ModelMetadata("m", Settings(), Interface())
    try:
        call = decode(HttpRequest(route, read_form(body) or body, headers), model)
        print(200, len(call.items), "item")
    except RequestError as error:
        print(error.status, error)
