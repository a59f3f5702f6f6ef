"""KServe's gRPC calls that load and unload a model."""

from __future__ import annotations

import asyncio
from typing import Any

from surehand.core.errors import RequestError
from surehand.server.dialects import NativeDialect
from surehand.server.grpc_messages import pb
from surehand.server.management.api import ModelApi
from surehand.server.management.endpoints import load_by_name
from surehand.server.registry import ModelRegistry


class RepositoryCalls:
    """`api` is None if writes are off, and an error if they belong on another port."""

    def __init__(self, registry: ModelRegistry, api: ModelApi | RequestError | None) -> None:
        self._registry = registry
        self._api = api

    def methods(self) -> dict[str, Any]:
        return {"RepositoryModelLoad": self.load, "RepositoryModelUnload": self.unload}

    async def load(self, request: Any, context: Any) -> Any:
        # gRPC cancels a call whose caller has left, and over HTTP the load would go on.
        await asyncio.shield(load_by_name(self._registry, self._writer(), request.model_name))
        return pb.RepositoryModelLoadResponse(model_name=request.model_name, isLoaded=True)

    async def unload(self, request: Any, context: Any) -> Any:
        api = self._writer()
        self._registry.get(request.model_name, None, NativeDialect)
        await api.unregister_all(request.model_name)
        return pb.RepositoryModelUnloadResponse(model_name=request.model_name, isUnloaded=True)

    def _writer(self) -> ModelApi:
        if isinstance(self._api, ModelApi):
            return self._api
        raise self._api or NativeDialect.no_route("repository API", self._registry.names)
