"""Multi Model Server's `config.properties`, and the calls that register a store's archives."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from urllib.parse import urlencode

from surehand.core.errors import SetupError
from surehand.torchserve_files.generator.model_keys import choose_keys
from surehand.torchserve_files.generator.profiles import Profile, Target
from surehand.torchserve_files.generator.properties import (
    LOOPBACK,
    Listeners,
    Section,
    explained,
    request_limit,
)
from surehand.torchserve_files.generator.snapshot import SnapshotEntry, SnapshotModel, plan_entries

_MARK = "For Multi Model Server"
_MANAGEMENT = f"http://{LOOPBACK}:{Listeners.management}"


def is_for_mms(properties: str) -> bool:
    """Whether `mms_properties_text` wrote this config."""
    return f"\n# {_MARK}" in properties


def mms_properties_text(models: Sequence[SnapshotModel], target: Target) -> str:
    entries = _plan(models, target)
    return explained(list(_sections(entries, target)), entries, target)


def registration_urls(models: Sequence[SnapshotModel], target: Target) -> list[str]:
    return [_registration_url(entry) for entry in _plan(models, target)]


def _plan(models: Sequence[SnapshotModel], target: Target) -> list[SnapshotEntry]:
    """Plan the first version of each model only, since Multi Model Server has no versions."""
    if target.profile is Profile.kserve:
        raise SetupError("The kserve profile is for TorchServe in a pod. Give another --profile.")
    first: dict[str, SnapshotModel] = {}
    for model in models:
        first.setdefault(model.name, model)
    return plan_entries(list(first.values()), target)


def _registration_url(entry: SnapshotEntry) -> str:
    query = {
        "url": entry.model.file_name,
        "initial_workers": entry.workers,
        "batch_size": entry.keys["batchSize"].value,
        "max_batch_delay": entry.keys["maxBatchDelay"].value,
    }
    return f"{_MANAGEMENT}/models?{urlencode(query)}"


def _sections(entries: Sequence[SnapshotEntry], target: Target) -> Iterator[Section]:
    calls = "".join(f"\n  POST {_registration_url(entry)}" for entry in entries)
    yield (
        f"{_MARK}. It batches no model that it loads at start, so there is no\n"
        f"load_models. Once it is up, register each model:{calls}",
        {"model_store": "model-store"},
    )
    yield (
        "The server has no authentication, and whoever reaches management can run code.",
        {
            "inference_address": f"http://{LOOPBACK}:{Listeners.inference}",
            "management_address": _MANAGEMENT,
        },
    )
    yield (
        "surehand loads in each worker either way. With false, the server deals out the GPUs.",
        {"preload_model": False},
    )
    yield (
        "Without this, a model registered with no worker count gets one for each core.",
        {"default_workers_per_model": min(entry.workers for entry in entries)},
    )
    yield (
        "This limits a batch and also a load. default_response_timeout would count minutes.",
        {"default_response_timeout_seconds": max(_seconds(each, target) for each in entries)},
    )
    yield (
        "If this is true, malformed JSON kills a worker. A classic handler needs it to be true.",
        {"decode_input_request": not all(each.model.is_surehand for each in entries)},
    )
    yield (
        "This is a little over max_body_bytes, so that callers get surehand's clearer 413.\n"
        "It is lower where memory is short.",
        {"max_request_size": request_limit(entries, target)},
    )
    yield "A longer answer fails its whole batch.", {"max_response_size": 2**31 - 1}
    queue = max((each.keys["jobQueueSize"] for each in entries), key=lambda choice: choice.value)
    yield queue.reason, {"job_queue_size": queue.value}


def _seconds(entry: SnapshotEntry, target: Target) -> int:
    model = entry.model
    # This one timeout covers batches too, so a load cannot get 24 hours as it does on TorchServe.
    load = choose_keys(model.config, target, model.size, is_surehand=False)["startupTimeout"]
    return int(max(entry.keys["responseTimeout"].value, load.value))
