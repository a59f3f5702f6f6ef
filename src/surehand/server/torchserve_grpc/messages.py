"""The messages of TorchServe's gRPC services. Its Python package has no classes for them."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from typing import Any

import grpc
from google.protobuf import descriptor_pb2, message_factory

_Field = descriptor_pb2.FieldDescriptorProto
_TYPES = {
    str: _Field.TYPE_STRING,
    bytes: _Field.TYPE_BYTES,
    int: _Field.TYPE_INT32,
    bool: _Field.TYPE_BOOL,
}

# Each message's fields are numbered from 1, in this order. Those that surehand does not use are
# left off the end. The name of a message stands for a list of them, which is how a map is sent.
_FIELDS: dict[str, dict[str, type | str]] = {
    "Empty": {},
    "Text": {"text": str},
    "Prediction": {"prediction": bytes},
    "Input": {"name": str, "content": bytes},
    "Predictions": {"model_name": str, "model_version": str, "inputs": "Input"},
    "Version": {"model_name": str, "model_version": str},
    "DescribeModel": {"model_name": str, "model_version": str, "customized": bool},
    "ListModels": {"limit": int, "next_page_token": int},
    "RegisterModel": {
        "batch_size": int,
        "handler": str,
        "initial_workers": int,
        "max_batch_delay": int,
        "model_name": str,
        "response_timeout": int,
        "runtime": str,
        "synchronous": bool,
        "url": str,
        "s3_sse_kms": bool,
        "startup_timeout": int,
    },
    "ScaleWorker": {
        "model_name": str,
        "model_version": str,
        "max_worker": int,
        "min_worker": int,
        "number_gpu": int,
        "synchronous": bool,
    },
}


def _build() -> dict[str, Any]:
    file = descriptor_pb2.FileDescriptorProto(name="torchserve.proto", syntax="proto3")
    for message_name, fields in _FIELDS.items():
        message = file.message_type.add(name=message_name)
        for number, (name, kind) in enumerate(fields.items(), 1):
            field = message.field.add(name=name, number=number, label=_Field.LABEL_OPTIONAL)
            if isinstance(kind, str):
                field.type, field.type_name = _Field.TYPE_MESSAGE, f".{kind}"
                field.label = _Field.LABEL_REPEATED
            else:
                field.type = _TYPES[kind]
    classes: dict[str, Any] = message_factory.GetMessages([file])
    return classes


MESSAGES = _build()


def unary(answer: Callable[[Any, Any], Awaitable[Any]], request: str) -> Any:
    """Return a method that takes the message named `request`, and sends what `answer` returns."""
    return grpc.unary_unary_rpc_method_handler(answer, MESSAGES[request].FromString, _serialize)


def streaming(answer: Callable[[Any, Any], Awaitable[None]], request: str) -> Any:
    """Like `unary`, but `answer` sends its messages with `context.write`."""
    return grpc.unary_stream_rpc_method_handler(answer, MESSAGES[request].FromString, _serialize)


def _serialize(message: Any) -> Any:
    return message.SerializeToString()
