"""The served models, as OpenAI's clients list them."""

from __future__ import annotations

import time
from typing import Any

from starlette.requests import Request

from surehand.core.protocol.messages import HttpResponse, dump_json
from surehand.server.dialects import NativeDialect
from surehand.server.registry import ModelRegistry

_STARTED = int(time.time())


async def list_models(registry: ModelRegistry, request: Request) -> HttpResponse:
    """KServe's v1 protocol has the same path, and its clients read `models`."""
    names = registry.names
    document = {"models": names, "object": "list", "data": [_entry(name) for name in names]}
    return HttpResponse(dump_json(document))


async def describe_model(registry: ModelRegistry, request: Request) -> HttpResponse:
    model = registry.get(request.path_params["name"], None, NativeDialect)
    return HttpResponse(dump_json(_entry(model.source.name)))


def _entry(name: str) -> dict[str, Any]:
    return {"id": name, "object": "model", "created": _STARTED, "owned_by": "surehand"}
