"""Sets up the probe and metadata routes that KServe's Python library answers."""

from __future__ import annotations

from typing import Any

from kserve import errors as kserve_errors
from kserve import model_repository
from kserve.model_server import app as kserve_app
from kserve.protocol.dataplane import DataPlane
from kserve.protocol.model_repository_extension import ModelRepositoryExtension
from kserve.protocol.rest.server import RESTServer
from starlette.requests import Request
from starlette.responses import Response

from surehand.core.protocol.messages import as_request_error, error_response
from surehand.core.schema.model_schema import ModelSchema, without_parameters
from surehand.server import routes
from surehand.server.dialects import NativeDialect
from surehand.server.kserve_model import PooledModel
from surehand.server.openapi import published_schema
from surehand.server.registry import ModelRegistry
from surehand.server.wrapper_dialect import unknown_model


def set_up_kserve_routes(
    registry: ModelRegistry, plane: DataPlane, extension: ModelRepositoryExtension
) -> None:
    """Build the application behind `routes.from_kserve`, and give it surehand's error bodies."""

    async def not_found(request: Request, _: Exception) -> Response:
        return routes.refuse(request.scope, routes.no_route(registry, request.scope))

    async def no_model(request: Request, _: Exception) -> Response:
        error = unknown_model(registry, request.path_params["model_name"])
        return routes.refuse(request.scope, error or routes.no_route(registry, request.scope))

    async def not_ready(request: Request, _: Exception) -> Response:
        return routes.to_starlette(error_response(routes.NOT_READY))

    async def failed(request: Request, error: Exception) -> Response:
        """kserve's own 500 quotes the exception."""
        return routes.refuse(request.scope, as_request_error(error))

    RESTServer("kserve.model_server:app", plane, extension, 0).create_application()
    kserve_app.router.redirect_slashes = False
    for missing in (404, 405):
        kserve_app.add_exception_handler(missing, not_found)
    kserve_app.add_exception_handler(kserve_errors.ModelNotFound, no_model)
    for unready in ("ModelNotReady", "ServerNotReady", "ServerNotLive"):
        kserve_app.add_exception_handler(getattr(kserve_errors, unready), not_ready)
    kserve_app.add_exception_handler(Exception, failed)


class _RegistryView(model_repository.ModelRepository):  # type: ignore[misc]
    """Shows the registry's models to kserve."""

    def __init__(self, registry: ModelRegistry) -> None:
        super().__init__()
        self._registry = registry

    def get_model(self, name: str) -> PooledModel | None:
        return self.get_models().get(name)

    def get_models(self) -> dict[str, PooledModel]:
        models = self._registry.models
        return {name: PooledModel(name, models[name].pool) for name in self._registry.names}


class RegistryDataPlane(DataPlane):  # type: ignore[misc]
    """kserve's own data plane reports live and ready whatever state the models are in."""

    def __init__(self, registry: ModelRegistry) -> None:
        super().__init__(_RegistryView(registry))
        self._registry = registry

    def metadata(self) -> dict[str, Any]:
        """kserve lists its repository extension, whose routes are closed here."""
        return {**super().metadata(), "extensions": ["binary_tensor_data", "parameters"]}

    async def model_metadata(self, model_name: str, version: str | None = None) -> dict[str, Any]:
        """Answer gRPC's ModelMetadata, whose tensors have no room for parameters."""
        schema = published_schema(self._registry.get(model_name, version, NativeDialect))
        schema = schema or ModelSchema()
        inputs, outputs = without_parameters(schema.inputs), without_parameters(schema.outputs)
        return {"name": model_name, "platform": "", "inputs": inputs, "outputs": outputs}

    async def live(self) -> dict[str, str]:
        return {"status": "alive" if self._registry.alive else "dead"}

    async def ready(self) -> bool:
        return self._registry.ready
