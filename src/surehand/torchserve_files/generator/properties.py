"""The writer of TorchServe's `config.properties`, for the archives in a store."""

from __future__ import annotations

import hashlib
import ipaddress
import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import PurePath
from typing import Any

import javaproperties

from surehand.adapters.torchserve.wire import MAX_MESSAGE_BYTES
from surehand.core.errors import SetupError, quote
from surehand.torchserve_files import defaults
from surehand.torchserve_files.generator.profiles import Profile, Target, find_target
from surehand.torchserve_files.generator.sizing import memory_warning
from surehand.torchserve_files.generator.snapshot import (
    SnapshotEntry,
    SnapshotModel,
    plan_entries,
    snapshot_of,
)

LOOPBACK = defaults.HOST


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


@dataclass(frozen=True)
class Listeners:
    host: str = LOOPBACK
    """The address for inference. Management always listens on loopback."""
    inference: int = defaults.HTTP_PORTS["inference"]
    management: int = defaults.HTTP_PORTS["management"]
    metrics: int = defaults.HTTP_PORTS["metrics"]
    grpc_inference: int = defaults.GRPC_PORTS["inference"]
    grpc_management: int = defaults.GRPC_PORTS["management"]

    def __post_init__(self) -> None:
        if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9.-]{0,252}", self.host):
            raise SetupError(
                f"TorchServe cannot listen on {quote(self.host)}: give --host an IPv4 address or "
                "a name, with no port."
            )

    @property
    def need_tokens(self) -> bool:
        return not is_loopback(self.host)


# KServe's wrapper shares the container, and takes 8080 and 8081 itself.
BEHIND_WRAPPER = Listeners(inference=8085, management=8086)


_STAMP = "# Written by surehand, which replaces this file only while it is unedited: "
_WARNING = "# Warning: "
_QUEUE_NOTE = "An archive's own jobQueueSize wins, and pack writes one."
_MOUNTED_STORE = "/mnt/models/model-store"
_MEMORY_FOR_EACH_BODY_BYTE = 16  # Java's heap is a quarter of memory and holds copies.

Section = tuple[str, dict[str, Any]]
"""A comment, and the keys that it explains."""


def properties_text(
    models: Sequence[SnapshotModel],
    listeners: Listeners | None = None,
    install_requirements: bool = False,
    target: Target | None = None,
    store: str = "model-store",
) -> str:
    """Write the config. The first version of each model in `models` becomes its default."""
    target = target or find_target()
    entries = plan_entries(models, target)
    if target.profile is Profile.kserve:
        _check_wrapper_finds(models)
        where = _in_a_pod(listeners or BEHIND_WRAPPER)
    else:
        where = _on_a_machine(listeners or Listeners(), store)
    sections = [*where, *_behaviour(install_requirements), *_capacity(entries, target)]
    return explained([*sections, _models(entries, target)], entries, target)


def explained(sections: Sequence[Section], entries: Sequence[SnapshotEntry], target: Target) -> str:
    warning = memory_warning(target, [(each.workers, each.model.size) for each in entries])
    text = f"# {target}\n" + (f"{_WARNING}{warning}\n" if warning else "")
    for reason, values in sections:
        text += "\n" + "".join(f"# {line}\n" for line in reason.splitlines())
        text += "".join(_line(key, value) for key, value in values.items())
    return text


def _addresses(listeners: Listeners) -> dict[str, Any]:
    return {
        "inference_address": f"http://{listeners.host}:{listeners.inference}",
        "management_address": f"http://{LOOPBACK}:{listeners.management}",
        "grpc_inference_address": listeners.host,
        "grpc_inference_port": listeners.grpc_inference,
        "grpc_management_port": listeners.grpc_management,
    }


def _on_a_machine(listeners: Listeners, store: str) -> Iterator[Section]:
    metrics = {"metrics_address": f"http://{LOOPBACK}:{listeners.metrics}"}
    yield (
        "Management and metrics always listen on loopback. --host moves only inference.",
        {**_addresses(listeners), **metrics},
    )
    tokens = (
        "Inference is open to the network, so callers need a token. TorchServe writes the keys\n"
        "to key_file.json in the folder that it starts in, and they expire after an hour."
        if listeners.need_tokens
        else "Tokens are off, because every port is on loopback and TorchServe's expire hourly."
    )
    yield tokens, {"disable_token_authorization": not listeners.need_tokens}
    reason = "This is relative to the folder that TorchServe starts in. --model-store overrides it."
    yield reason, {"model_store": store}


def _in_a_pod(listeners: Listeners) -> Iterator[Section]:
    yield "KServe's wrapper uses 8080 and 8081, and forwards to these ports.", _addresses(listeners)
    metrics = {"metrics_address": f"http://0.0.0.0:{listeners.metrics}"}
    yield "The runtime tells Prometheus to read this port of the pod.", metrics
    yield "The wrapper cannot send a token.", {"disable_token_authorization": True}
    yield "KServe mounts the store here, and its wrapper reads it.", {"model_store": _MOUNTED_STORE}


def _check_wrapper_finds(models: Sequence[SnapshotModel]) -> None:
    names = [model.file_name for model in models]
    files = [name for name in names if name.endswith((".mar", ".tar.gz"))]
    if files == names and not any(PurePath(name).suffixes == [".mar"] for name in names):
        raise SetupError(
            f"KServe's wrapper would find no model in {names[0]!r}. "
            "It needs a .mar with no other dot in its name."
        )


def _behaviour(install_requirements: bool) -> Iterator[Section]:
    yield (
        "This turns on the v2 health routes and gRPC ModelInfer. Leave service_envelope unset,\n"
        "because envelopes fail on batches. Leave enable_envvars_config off too, or KServe would\n"
        "set an envelope through it.",
        {"ts_open_inference_protocol": True},
    )
    yield (
        "Without these /metrics is empty, and a worker's own metrics are dropped.",
        {"metrics_mode": "prometheus", "model_metrics_auto_detect": True},
    )
    yield (
        "Whether to run pip on each archive's requirements.txt at every start.",
        {"install_py_dep_per_model": install_requirements},
    )


def _capacity(entries: Sequence[SnapshotEntry], target: Target) -> Iterator[Section]:
    has_others = not all(each.model.is_surehand for each in entries)
    yield (
        "surehand decodes bodies itself. A classic handler needs this to be true.",
        {"decode_input_request": has_others},
    )
    limit = request_limit(entries, target)
    yield (
        "This is a little over max_body_bytes, so that callers get surehand's clearer 413.\n"
        "It is lower where memory is short.",
        {"max_request_size": limit},
    )
    if has_others:
        yield "A longer answer kills a classic handler's worker.", {"max_response_size": limit}
    queue = max((each.keys["jobQueueSize"] for each in entries), key=lambda choice: choice.value)
    yield (
        f"{queue.reason}\n{_QUEUE_NOTE}",
        {"job_queue_size": queue.value},
    )
    if target.profile not in (None, Profile.kserve):
        yield "TorchServe spreads its workers over this many GPUs.", {"number_of_gpu": target.gpus}


def request_limit(entries: Sequence[SnapshotEntry], target: Target) -> int:
    return min(max(_body_bytes(each, target) for each in entries) + MAX_MESSAGE_BYTES, 2**31 - 1)


def _body_bytes(entry: SnapshotEntry, target: Target) -> int:
    config = entry.model.config
    if "max_body_bytes" in config.chosen or not target.profile:
        return config.settings.max_body_bytes
    return min(config.settings.max_body_bytes, target.memory // _MEMORY_FOR_EACH_BODY_BYTE)


def _models(entries: Sequence[SnapshotEntry], target: Target) -> Section:
    lines = ["Each model has the name in its manifest. KServe's wrapper needs this on one line."]
    for entry in entries:
        lines += entry.explain()
    workers = sum(entry.workers for entry in entries)
    if len(entries) == 1 and entries[0].model.is_surehand:
        lines.append("Threads need no setting: the workers divide the cores among themselves.")
    elif target.profile:
        lines += [
            "Threads cannot be set in this file. So that workers never compete for a core,",
            f"start TorchServe with OMP_NUM_THREADS={max(1, target.cores // workers)}",
        ]
    return "\n".join(lines), {"model_snapshot": snapshot_of(entries)}


def _line(key: str, value: object) -> str:
    text = json.dumps(value) if isinstance(value, bool) else str(value)
    # KServe's wrapper cannot read escapes, and Java does not need these ones.
    return re.sub(r"\\([:=#!])", r"\1", javaproperties.join_key_value(key, text)) + "\n"


def stamped(text: str) -> str:
    return f"{_STAMP}{hashlib.sha256(text.encode()).hexdigest()[:12]}\n{text}"


def is_unedited(text: str) -> bool:
    return text == stamped(text.partition("\n")[2])


def profile_of(text: str) -> Profile | None:
    """The profile named in the header of a generated config."""
    named = re.search(r"^# The (\w+) profile, for ", text, re.MULTILINE)
    return Profile.__members__.get(named[1]) if named else None


def warnings_in(text: str) -> list[str]:
    return re.findall(rf"^{_WARNING}(.*)", text, re.MULTILINE)


def queue_warnings(models: Sequence[SnapshotModel], target: Target) -> Iterator[str]:
    """Warn of each archive whose own `jobQueueSize` differs from the profile's."""
    for entry in plan_entries(models, target):
        packed, wanted = entry.model.packed_queue, entry.keys["jobQueueSize"].value
        if target.profile and packed and packed != wanted:
            yield (
                f"{quote(entry.model.file_name)} has jobQueueSize {packed}, which beats this "
                f"profile's {wanted}. Pack it again with `surehand pack --profile "
                f"{target.profile.value}`, or with jobQueueSize: {wanted} in its model-config.yaml."
            )
