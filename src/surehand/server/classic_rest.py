"""TorchServe's inference routes, for the models whose handlers were written for it."""

from __future__ import annotations

from collections.abc import Mapping
from urllib.parse import parse_qsl

from starlette.types import Scope

from surehand.classic import replies
from surehand.classic.routes import Target, target_of
from surehand.classic.spec import call_for, new_request_id
from surehand.core.errors import InvalidInput, RequestError
from surehand.core.protocol.messages import DecodedRequest, HttpResponse, Part
from surehand.core.protocol.v2 import ModelMetadata
from surehand.core.telemetry.request_stats import RequestStats
from surehand.server.asgi import SPELLED_NAMES
from surehand.server.classic_forms import fields_of
from surehand.server.endpoint import Passage
from surehand.server.registry import ModelRegistry
from surehand.torchserve_files.registration import Registration
from surehand.workers.pool import WorkerPool


def classic_route(registry: ModelRegistry, scope: Scope) -> Passage | None:
    """None leaves the request to surehand's own routes."""
    target = target_of(scope["path"]) if scope["method"] != "OPTIONS" else None
    if not target:
        return None
    name = _name_in_query(registry, scope) if target.name is None else target.name
    known = registry.find(name) or registry.find(name, target.version)
    if not (registry.source(known).classic if known else registry.is_all_classic):
        return None
    pool = find_version(registry, name, target.version)
    registration = registry.source(pool).classic
    return _ClassicInference(pool, registration, target) if registration else None


def find_version(registry: ModelRegistry, name: str, version: str | None) -> WorkerPool:
    if pool := registry.find(name, version):
        return pool
    raise (
        replies.no_version(name, version)
        if version and registry.find(name)
        else replies.no_model(name)
    )


def _name_in_query(registry: ModelRegistry, scope: Scope) -> str:
    name = dict(reversed(_query(scope))).get("model_name")
    if not name and len(registry.names) == 1:
        return registry.names[0]
    if name is not None:
        return name
    problem = replies.refusal(InvalidInput("Parameter model_name is required."))
    raise replies.Answered(problem)


def _query(scope: Scope) -> list[tuple[str, str]]:
    return parse_qsl(scope["query_string"].decode("latin-1").replace(";", "&"), True)


class _ClassicInference(Passage):
    def __init__(self, pool: WorkerPool, registration: Registration, target: Target) -> None:
        super().__init__(pool)
        self._envelope = registration.envelope_on(is_v2=target.is_v2)
        self._target = target

    def stats(self, headers: Mapping[str, str]) -> RequestStats:
        return RequestStats(new_request_id())

    def encoding(self, headers: dict[str, str]) -> str:
        """None, since a handler that takes compressed bodies inflates them itself."""
        return ""

    def refusal(self, error: RequestError) -> HttpResponse:
        return replies.refusal(error)

    def decode(
        self,
        scope: Scope,
        headers: dict[str, str],
        body: bytes,
        stats: RequestStats,
        model: ModelMetadata,
    ) -> DecodedRequest[HttpResponse]:
        in_query = _query(scope) if self._target.explains is None else []
        fields = [(name, Part(value.encode())) for name, value in in_query]
        fields += fields_of(Part(body, headers.get("content-type", "")))
        told = {**headers_as_sent(scope, headers, len(body)), **self._target.headers()}
        return call_for(stats.id, told, fields, self._envelope)


def headers_as_sent(scope: Scope, lowered: Mapping[str, str], length: int) -> dict[str, str]:
    """TorchServe gathers a body before the handler sees the headers, and corrects them to match."""
    headers = {
        spelled.decode("latin-1"): value.decode("latin-1")
        for spelled, (name, value) in zip(scope.get(SPELLED_NAMES, ()), scope["headers"])
        if name not in (b"transfer-encoding", b"expect")
    }
    if "content-length" not in lowered:
        headers["content-length"] = str(length)
    return headers
