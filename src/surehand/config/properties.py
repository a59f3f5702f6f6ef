"""TorchServe's `config.properties`, for the archives in a store."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import javaproperties

from surehand.adapters.torchserve_wire import MAX_MESSAGE_BYTES
from surehand.config.model_keys import with_torchserve_keys
from surehand.model_config import ModelConfig

_SNAPSHOT_KEYS = (
    "minWorkers",
    "maxWorkers",
    "batchSize",
    "maxBatchDelay",
    "responseTimeout",
    "startupTimeout",
)
_STAMP = "# Written by surehand, which replaces this file only while it is unedited: "


@dataclass(frozen=True)
class ServedArchive:
    name: str
    version: str
    file_name: str
    config: ModelConfig
    is_surehand: bool = True


@dataclass(frozen=True)
class Listeners:
    host: str = "127.0.0.1"
    inference: int = 8080
    management: int = 8081
    metrics: int = 8082
    grpc_inference: int = 7070
    grpc_management: int = 7071


def properties_text(
    archives: Sequence[ServedArchive], listeners: Listeners, install_requirements: bool = False
) -> str:
    host = f"[{listeners.host}]" if ":" in listeners.host else listeners.host
    body_bytes = max(archive.config.settings.max_body_bytes for archive in archives)
    sections: dict[str, dict[str, Any]] = {
        "Only inference may leave loopback. Tokens guard inference too and expire hourly.": {
            "inference_address": f"http://{host}:{listeners.inference}",
            "management_address": f"http://127.0.0.1:{listeners.management}",
            "metrics_address": f"http://127.0.0.1:{listeners.metrics}",
            "grpc_inference_address": listeners.host,
            "grpc_inference_port": listeners.grpc_inference,
            "grpc_management_port": listeners.grpc_management,
            "disable_token_authorization": True,
        },
        "The v2 health routes and gRPC ModelInfer. surehand needs no service_envelope.": {
            "ts_open_inference_protocol": True
        },
        "Follows max_body_bytes, with room for surehand to send its own, clearer 413.": {
            "max_request_size": min(body_bytes + MAX_MESSAGE_BYTES, 2**31 - 1)
        },
        "surehand decodes bodies itself. Other handlers need this to be true.": {
            "decode_input_request": not all(archive.is_surehand for archive in archives)
        },
        "Whether to run pip on each archive's requirements.txt at every start.": {
            "install_py_dep_per_model": install_requirements
        },
        "Relative to the folder that TorchServe starts in. --model-store overrides it.": {
            "model_store": "model-store"
        },
        "Each name is the manifest's: under any other, TorchServe starts a worker for each CPU.": {
            "model_snapshot": _snapshot(archives)
        },
    }
    text = "".join(
        f"\n# {reason}\n" + "".join(_line(key, value) for key, value in entries.items())
        for reason, entries in sections.items()
    )
    return f"{_STAMP}{_digest(text)}\n{text}"


def is_unedited(text: str) -> bool:
    stamp, _, rest = text.partition("\n")
    return stamp == _STAMP + _digest(rest)


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:12]


def _line(key: str, value: object) -> str:
    text = json.dumps(value) if isinstance(value, bool) else str(value)
    # KServe's wrapper reads the file line by line, and so cannot undo an escaped colon.
    escaped = javaproperties.join_key_value(key, text).replace("\\:", ":")
    return f"{escaped}\n"


def _snapshot(archives: Sequence[ServedArchive]) -> str:
    models: dict[str, dict[str, Any]] = {}
    for archive in archives:
        keys = with_torchserve_keys(archive.config).torchserve
        if not archive.is_surehand:  # Its handler may answer only the first request of a batch.
            keys["batchSize"] = archive.config.torchserve.get("batchSize", 1)
        versions = models.setdefault(archive.name, {})
        versions[archive.version] = {
            "defaultVersion": not versions,
            "marName": archive.file_name,
            **{key: keys[key] for key in _SNAPSHOT_KEYS},
        }
    snapshot = {"name": "startup.cfg", "modelCount": len(archives), "models": models}
    return json.dumps(snapshot, separators=(",", ":"))
