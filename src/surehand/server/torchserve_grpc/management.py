"""TorchServe's ManagementAPIsService. Each call answers with the text of its HTTP route."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from typing import Any

import grpc
from grpc_interceptor.exceptions import GrpcException

from surehand.classic import replies
from surehand.core.errors import RequestError
from surehand.repository.registering import RegisterRequest
from surehand.server.grpc_codec import count_refusal
from surehand.server.management import describing
from surehand.server.management.api import ModelApi, refusal
from surehand.server.registry import ModelRegistry
from surehand.server.torchserve_grpc.errors import code_for, handler_failure, to_grpc_exception
from surehand.server.torchserve_grpc.messages import MESSAGES, unary

_SERVICE = "org.pytorch.serve.grpc.management.ManagementAPIsService"
# TorchServe catches neither a conflict nor the removal of a default version, so both are UNKNOWN.
_UNCAUGHT_STATUSES = (403, 409)
# An HTTP request from which the handler gets no header, not even the length that is filled in.
_NO_HEADERS = {"headers": [(b"content-length", b"0")]}


def management_service(registry: ModelRegistry, api: ModelApi | RequestError | None) -> Any:
    """`api` is None if writes are off, and an error if they belong on another port."""
    service = _Service(registry, api)
    methods = {
        "ListModels": _method(service.list_models, "ListModels"),
        "DescribeModel": _method(service.describe, "DescribeModel"),
        "RegisterModel": _method(service.register, "RegisterModel"),
        "ScaleWorker": _method(service.scale, "ScaleWorker"),
        "SetDefault": _method(service.set_default, "Version"),
        "UnregisterModel": _method(service.unregister, "Version"),
    }
    return grpc.method_handlers_generic_handler(_SERVICE, methods)


def _method(call: Callable[[Any], Awaitable[str]], request: str) -> Any:
    async def answer(message: Any, context: Any) -> Any:
        try:
            return MESSAGES["Text"](text=await call(message))
        except replies.TorchServeError as error:
            count_refusal(error)
            is_uncaught = error.status in _UNCAUGHT_STATUSES
            code = grpc.StatusCode.UNKNOWN if is_uncaught else code_for(error.status)
            raise to_grpc_exception(error, code) from None

    return unary(answer, request)


class _Service:
    """In a message, an empty text or a number below 1 means that none was given."""

    def __init__(self, registry: ModelRegistry, api: ModelApi | RequestError | None) -> None:
        self._registry = registry
        self._api = api

    async def list_models(self, message: Any) -> str:
        """As on TorchServe, a call with no limit gets an empty page."""
        return _json(describing.list_models(self._registry, message.limit, message.next_page_token))

    async def describe(self, message: Any) -> str:
        name, version = message.model_name, message.model_version or None
        if version == "all" or not message.customized:
            return _json(await describing.describe(self._registry, name, version))
        is_known = self._registry.find(name, version)
        try:
            return _json(await describing.describe(self._registry, name, version, _NO_HEADERS))
        except RequestError as error:
            if is_known:
                raise handler_failure(error) from None
            raise to_grpc_exception(error, grpc.StatusCode.INTERNAL) from None

    async def register(self, message: Any) -> str:
        request = RegisterRequest(
            url=message.url or None,
            model_name=message.model_name or None,
            handler=message.handler or None,
            runtime=message.runtime or None,
            batch_size=message.batch_size,
            max_batch_delay=message.max_batch_delay if message.max_batch_delay > 0 else -1,
            initial_workers=message.initial_workers if message.initial_workers > 0 else None,
            synchronous=message.synchronous,
            response_timeout=message.response_timeout,
            startup_timeout=message.startup_timeout,
        )
        return (await self._writer().register(request)).text

    async def scale(self, message: Any) -> str:
        name, version = message.model_name, message.model_version or None
        least = max(1, message.min_worker)
        most = message.max_worker if message.max_worker > 0 else least
        return (await self._writer().scale(name, version, least, most, message.synchronous)).text

    async def set_default(self, message: Any) -> str:
        return (await self._writer().set_default(message.model_name, message.model_version)).text

    async def unregister(self, message: Any) -> str:
        api = self._writer()
        if not message.model_name:
            raise refusal(400, "Parameter url is required.")  # It is TorchServe's text.
        return (await api.unregister(message.model_name, message.model_version or None)).text

    def _writer(self) -> ModelApi:
        if isinstance(self._api, ModelApi):
            return self._api
        if self._api:
            count_refusal(self._api)
            raise GrpcException(str(self._api), grpc.StatusCode.UNIMPLEMENTED)
        disabled = refusal(403, "Model API disabled", "ModelException")
        count_refusal(disabled)
        raise to_grpc_exception(disabled, grpc.StatusCode.PERMISSION_DENIED)


def _json(value: Any) -> str:
    return replies.json_response(value).body.decode().removesuffix("\n")
