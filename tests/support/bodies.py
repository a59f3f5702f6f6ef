"""Takes an HTTP body through a handler and back, with no server."""

import json

import httpx

from surehand.core.engine.scheduler import Job
from surehand.core.protocol.decoding import HttpRequest, WireFormat, decode
from surehand.core.protocol.messages import Part
from surehand.core.protocol.v2 import ModelMetadata
from surehand.server.forms import read_form


def send(client, route=WireFormat.PREDICTIONS, **request):
    return json.loads(response_to(client, route, **request).body)


def response_to(client, route=WireFormat.PREDICTIONS, **request):
    """`client` is a `surehand.testing.Client`, and `request` has httpx's arguments."""
    engine, built = client._engine, httpx.Request("POST", "http://127.0.0.1/", **request)
    body = Part(built.read(), built.headers.get("content-type", ""))
    model = ModelMetadata("m", engine.settings, engine.signature.interface)
    decoded = decode(HttpRequest(route, read_form(body) or body, built.headers), model)
    job = Job(decoded.items, decoded.parameters, float("inf"), decoded.item_label)
    job.fails_items = decoded.fails_items
    engine.run([job])
    return decoded.reply(job.result())
