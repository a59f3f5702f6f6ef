"""The Open Inference Protocol's gRPC messages, as KServe's Python library defines them.

Their generated module needs only protobuf. Importing it by name would first import all of kserve,
with pandas and the Kubernetes client, which takes a second and 100 MB. So it is loaded by its path.
"""

from __future__ import annotations

import sys
from collections.abc import Awaitable, Callable, Mapping
from importlib import util
from typing import Any

import grpc

_MODULE = "kserve.protocol.grpc.grpc_predict_v2_pb2"


def _load() -> Any:
    package: Any = util.find_spec("kserve")
    path = f"{package.submodule_search_locations[0]}/protocol/grpc/grpc_predict_v2_pb2.py"
    spec: Any = util.spec_from_file_location(_MODULE, path)
    module = util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


# A `KServeModel` has imported kserve, and must answer it with that module's own classes.
pb: Any = sys.modules.get(_MODULE) or _load()


def open_inference_service(methods: Mapping[str, Callable[[Any, Any], Awaitable[Any]]]) -> Any:
    """Return KServe's service with these methods, each of which takes a message and a context."""
    handlers = {
        name: grpc.unary_unary_rpc_method_handler(
            answer,
            getattr(pb, f"{name}Request").FromString,
            getattr(pb, f"{name}Response").SerializeToString,
        )
        for name, answer in methods.items()
    }
    return grpc.method_handlers_generic_handler("inference.GRPCInferenceService", handlers)
