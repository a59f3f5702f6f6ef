"""Which requests get the dialect of KServe's TorchServe runtime, which `wrapper_dialect` has.

That module imports all of kserve, so only a server that has such a model imports it.
"""

from __future__ import annotations

from starlette.types import Scope

from surehand.core.errors import RequestError
from surehand.core.protocol.decoding import WireFormat
from surehand.server.dialects import Dialect
from surehand.server.registry import ModelRegistry, ServedModel
from surehand.torchserve_files.registration import BY_ROUTE, Registration


def dialect_on(wire_format: WireFormat, model: ServedModel) -> Dialect:
    """Return the dialect that a model has on the routes of one wire format."""
    registration = behind_wrapper(model)
    if not registration or wire_format not in (WireFormat.V1, WireFormat.V2):
        return model.dialect
    from surehand.server.wrapper_dialect import WrapperDialect

    return WrapperDialect(model.source.name, registration)


def refuse_unknown_model(registry: ModelRegistry, scope: Scope) -> None:
    """Resolve a route to the wrapper's 404 where that applies, or leave it to a later route."""
    if error := unknown_model(registry, scope["path_params"]["name"]):
        raise error


def unknown_model(registry: ModelRegistry, name: str) -> RequestError | None:
    """Return the wrapper's 404 if no model has this name, and every model has this dialect."""
    if registry.find(name):  # Every v1 and v2 request comes here, so this is checked first.
        return None
    models = registry.models.values()
    if not models or not all(map(behind_wrapper, models)):
        return None
    from surehand.server.wrapper_dialect import no_such_model

    return no_such_model(name)


def behind_wrapper(model: ServedModel) -> Registration | None:
    registration = model.source.classic
    return registration if registration and registration.envelope == BY_ROUTE else None
