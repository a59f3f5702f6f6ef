"""The writer of `model-config.yaml`. It keeps the user's keys and tunes the rest."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import yaml

from surehand.core.errors import SetupError, quote
from surehand.core.model_config import FILE_NAME, ModelConfig
from surehand.torchserve_files.generator import sizing
from surehand.torchserve_files.generator.profiles import Target, find_target
from surehand.torchserve_files.generator.sizing import Choice

_NUMBERS = (
    "minWorkers",
    "maxWorkers",
    "batchSize",
    "maxBatchDelay",
    "jobQueueSize",
    "responseTimeout",
    "startupTimeout",
)
_DERIVED = "derivedByPack"
"""The YAML key that lists the values `pack` chose. A later profile may replace only those."""
_OWN = "The model's own config sets this."


def choose_keys(
    config: ModelConfig, target: Target, model_bytes: int = 0, is_surehand: bool = True
) -> dict[str, Choice]:
    """Choose each of TorchServe's numbers. The user's values win, and `workers` wins over all."""
    config = _as_chosen(config)
    own = {key: Choice(value, _OWN) for key, value in _own_numbers(config).items()}
    workers = own.get("minWorkers") or sizing.choose_workers(config, target, model_bytes)
    most = own.get("maxWorkers")
    if config.settings.workers:
        workers = Choice(config.settings.workers, _OWN)
    elif most and most.value < workers.value and "minWorkers" not in own:
        workers = most
    if not most or most.value < workers.value:
        most = Choice(workers.value, "TorchServe needs both minWorkers and maxWorkers.")
    batching = {**sizing.choose_batching(target, is_surehand), **own}
    keys = {
        **batching,
        "jobQueueSize": sizing.choose_queue(target, workers.value, batching["batchSize"].value),
        **sizing.choose_timeouts(config.settings, model_bytes, is_surehand),
        **own,
        "minWorkers": workers,
        "maxWorkers": most,
    }
    return {key: keys[key] for key in _NUMBERS}


def _own_numbers(config: ModelConfig) -> dict[str, int]:
    numbers = {}
    for key in filter(config.torchserve.__contains__, _NUMBERS):
        value = config.torchserve[key]
        if isinstance(value, str) and value.strip().isdecimal() and len(value) < 20:
            value = int(value)  # TorchServe would skip a quoted number.
        if type(value) is not int or not 0 <= value < 2**31:
            shown = type(value).__name__ if isinstance(value, (list, dict)) else quote(value)
            raise SetupError(f"{FILE_NAME}: {key} must be a whole number, not {shown}.")
        # A snapshot takes 0 literally, and would start no worker or time out every batch.
        if value or key == "maxBatchDelay":
            numbers[key] = value
        elif key in ("minWorkers", "batchSize"):
            numbers[key] = 1
    return numbers


def with_torchserve_keys(
    config: ModelConfig, target: Target | None = None, model_bytes: int = 0
) -> ModelConfig:
    """Fill in the TorchServe keys that the user left out."""
    config = _as_chosen(config)
    chosen = choose_keys(config, target or find_target(), model_bytes)
    keys = {key: choice.value for key, choice in chosen.items()}
    derived = {key: value for key, value in keys.items() if key not in config.torchserve}
    # Write `workers` even when unset, or the built-in server would take minWorkers as chosen.
    settings = {"workers": None, **config.chosen}
    return ModelConfig(settings, config.options, {**config.torchserve, **keys, _DERIVED: derived})


def without_derived_keys(config: ModelConfig) -> ModelConfig:
    """Undo `with_torchserve_keys`, so that the keys can be derived again from new settings."""
    keys = dict(config.torchserve)
    derived = keys.pop(_DERIVED, None)
    if not isinstance(derived, dict):
        derived = _unlisted(config)
    own = {key: value for key, value in keys.items() if (key, value) not in derived.items()}
    return replace(config, torchserve=own)


def _as_chosen(config: ModelConfig) -> ModelConfig:
    return without_derived_keys(config) if _DERIVED in config.torchserve else config


def _unlisted(config: ModelConfig) -> dict[str, Any]:
    """The values that `pack` derived in early archives, which have no `derivedByPack` list."""
    workers = config.settings.workers or 1
    response, startup = sizing.choose_timeouts(config.settings, 0, is_surehand=True).values()
    return dict(zip(_NUMBERS, (workers, workers, 64, 5, 1024, response.value, startup.value)))


def model_config_text(config: ModelConfig) -> str:
    return yaml.safe_dump(config.to_document(), sort_keys=False)


def explained_config_text(
    config: ModelConfig, target: Target, model_bytes: int, is_surehand: bool = True
) -> str:
    """A model-config.yaml with a comment on each key. `config` holds only the user's choices."""
    keys = choose_keys(config, target, model_bytes, is_surehand)
    lines = [f"# {target}"]
    if warning := sizing.memory_warning(target, [(keys["minWorkers"].value, model_bytes)]):
        lines.append(f"# Warning: {warning}")
    if is_surehand:
        lines.append("# For a surehand handler. One that reads only data[0] needs batchSize: 1.")
    for key, (value, reason) in keys.items():
        lines += ["", f"# {reason}", f"{key}: {value}"]
    rest = {key: value for key, value in config.torchserve.items() if key not in keys}
    if is_surehand or config.chosen:
        lines += ["", "# With workers left open, the built-in server starts one for each GPU."]
        settings = {**config.chosen, "workers": config.settings.workers or "auto"}
        rest = ModelConfig(settings, config.options, rest).to_document()
    return "\n".join([*lines, yaml.safe_dump(rest, sort_keys=False) if rest else ""])
