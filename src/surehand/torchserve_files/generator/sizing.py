"""The choice of TorchServe's numbers for a model on a machine, each with its reason."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any, NamedTuple

from surehand.core.errors import counted
from surehand.core.model_config import ModelConfig
from surehand.core.settings import Settings
from surehand.torchserve_files import defaults
from surehand.torchserve_files.generator.profiles import Profile, Target, size

_FRONT_END_BYTES = 500_000_000
_PYTHON_AND_TORCH_BYTES = 500_000_000
_SLOW_DISK_BYTES_A_SECOND = 10_000_000
_CORES_A_WORKER = 2  # Two workers with a core each were no faster than one with both.


class Choice(NamedTuple):
    value: Any
    reason: str


def worker_bytes(model_bytes: int) -> int:
    """Estimate a worker's memory. Loading or repacking the weights can take a second copy."""
    return _PYTHON_AND_TORCH_BYTES + 2 * model_bytes


def share_of(target: Target, model_bytes: int, all_bytes: list[int]) -> Target:
    """One model's share of the cores and memory of a machine that serves all the models."""
    spare = target.memory - _FRONT_END_BYTES
    memory = spare * worker_bytes(model_bytes) // sum(map(worker_bytes, all_bytes))
    cores = max(1, target.cores // len(all_bytes))
    return replace(target, cores=cores, memory=_FRONT_END_BYTES + memory)


def choose_workers(config: ModelConfig, target: Target, model_bytes: int) -> Choice:
    if gpu_groups := _gpu_groups(config, target):
        wanted = Choice(gpu_groups, "Each GPU gets one worker. A second would copy the weights.")
    elif target.profile is Profile.throughput and target.cores >= 2 * _CORES_A_WORKER:
        wanted = Choice(target.cores // _CORES_A_WORKER, "Each worker gets two cores.")
    else:
        wanted = Choice(1, "A single worker holds the model once, and uses every core.")
    each = worker_bytes(model_bytes)
    room = max(1, (target.memory - _FRONT_END_BYTES) // each)
    if room < wanted.value:
        return Choice(room, f"No more workers fit in memory, at about {size(each)} each.")
    return wanted


def _gpu_groups(config: ModelConfig, target: Target) -> int:
    """How many workers fit on the GPUs. A worker of a parallel model takes several GPUs."""
    keys = config.torchserve
    if config.settings.device not in ("auto", "cuda") or keys.get("deviceType") == "cpu":
        return 0
    ids, torchrun = keys.get("deviceIds"), keys.get("torchrun")
    gpus = min(target.gpus, len(ids)) if ids and isinstance(ids, list) else target.gpus
    each = torchrun.get("nproc-per-node") if isinstance(torchrun, dict) else None
    each = each or keys.get("parallelLevel")
    return gpus and max(1, gpus // (each if type(each) is int and each > 0 else 1))


def choose_batching(target: Target, is_surehand: bool) -> dict[str, Choice]:
    if not is_surehand:
        batch = Choice(1, "A classic handler might read only data[0]. Its YAML can ask for more.")
    else:
        batch = Choice(64, "This counts requests. With more at once, sorting saves more padding.")
    if target.profile is Profile.throughput:
        delay = Choice(5, "A caller waits up to this many milliseconds, so that batches fill.")
    else:
        delay = Choice(1, "A single caller waits this many milliseconds. At 0, batches stay tiny.")
    return {"batchSize": batch, "maxBatchDelay": delay}


def choose_queue(target: Target, workers: int, batch_size: int) -> Choice:
    batches = 2 if target.profile is Profile.latency else 16
    if batches * workers * batch_size <= defaults.JOB_QUEUE_SIZE:
        return Choice(
            defaults.JOB_QUEUE_SIZE,
            "The queue is short, because no timeout covers it. Further requests get a 503.",
        )
    reason = f"The queue holds {batches} batches for each worker. Further requests get a 503."
    return Choice(min(batches * workers * batch_size, 2**31 - 1), reason)


def choose_timeouts(settings: Settings, model_bytes: int, is_surehand: bool) -> dict[str, Choice]:
    if is_surehand:
        response = Choice(
            math.ceil((settings.timeout + settings.chunk_timeout) * 1.25) + 10,
            "These seconds exceed timeout plus chunk_timeout, so a late request just gets a 504.",
        )
        startup = Choice(24 * 3600, "This is a day, since TorchServe only restarts a slow load.")
    else:
        response = Choice(
            defaults.RESPONSE_TIMEOUT, "A worker is killed after this many seconds on a batch."
        )
        startup = Choice(
            defaults.STARTUP_TIMEOUT + model_bytes // _SLOW_DISK_BYTES_A_SECOND,
            f"These seconds allow for imports and reading {size(model_bytes)} from a slow disk.",
        )
    return {"responseTimeout": response, "startupTimeout": startup}


def memory_needed(workers_and_sizes: list[tuple[int, int]]) -> int:
    """Estimate the memory of TorchServe and all its workers. `check` uses the same estimate."""
    return _FRONT_END_BYTES + sum(number * worker_bytes(each) for number, each in workers_and_sizes)


def memory_warning(target: Target, workers_and_sizes: list[tuple[int, int]]) -> str | None:
    workers = sum(number for number, _ in workers_and_sizes)
    need = memory_needed(workers_and_sizes)
    if not target.profile or need <= target.memory:
        return None
    return (
        f"TorchServe and {counted(workers, 'worker')} may need {size(need)}, "
        f"and there is {size(target.memory)}. Give it more memory, or fewer workers."
    )
