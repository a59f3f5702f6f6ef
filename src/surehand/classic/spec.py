"""What the front needs in order to run a classic archive, without importing TorchServe."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from surehand.classic.replies import Answered
from surehand.core.engine.loading import ModelSpec
from surehand.core.model_config import ModelConfig
from surehand.core.protocol.messages import DecodedRequest, HttpResponse, Part
from surehand.torchserve_files.registration import BY_ROUTE, Registration

# These read a batch's first request and no other.
_ONE_AT_A_TIME = ("kserve", "kservev2", BY_ROUTE)
_NOT_CACHED = {"cache-control": "no-cache; no-store, must-revalidate, private"}


@dataclass(frozen=True)
class _Maker:
    name: str
    registration: Registration

    def __call__(self) -> Any:
        from surehand.classic.handler import ClassicHandler

        named = type(self.name, (ClassicHandler,), {})  # Messages speak of a handler by its class.
        return named(self.name, self.registration)

    def __str__(self) -> str:
        return "TorchServe"


def spec_for(name: str, registration: Registration, root: Path, config: ModelConfig) -> ModelSpec:
    if registration.envelope in _ONE_AT_A_TIME:
        config = config.with_settings({"max_batch_size": 1})
    return ModelSpec(_Maker(name, registration), root, config)


def new_request_id() -> str:
    """Never the caller's own, since handlers rely on no two being equal."""
    digits = os.urandom(16).hex()  # The uuid module takes five times as long.
    return f"{digits[:8]}-{digits[8:12]}-4{digits[13:16]}-a{digits[17:20]}-{digits[20:]}"


def call_for(
    request_id: str,
    headers: Mapping[str, str],
    fields: Sequence[tuple[str, Part]],
    envelope: str,
) -> DecodedRequest[HttpResponse]:
    """One request is one item, whatever it holds."""
    item = (request_id, headers, [(name, part.content_type, part.content) for name, part in fields])
    # BaseHandler reads these two from a batch's first request alone, so each kind batches apart.
    kind = "".join(name for name in ("explain", "describe") if headers.get(name) == "True")
    parameters = {"envelope": envelope, "kind": kind} if envelope or kind else {}
    return DecodedRequest([item], parameters, "the request", _reply)


def _reply(answers: list[Any]) -> HttpResponse:
    ((body, status, headers),) = answers
    response = HttpResponse(body, status, {**headers, **_NOT_CACHED})
    if status >= 400:
        raise Answered(response)
    return response
