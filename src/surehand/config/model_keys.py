"""TorchServe's keys in `model-config.yaml`, derived from the model's settings."""

from __future__ import annotations

import math
from dataclasses import replace

import yaml

from surehand.errors import SetupError, quote
from surehand.model_config import FILE_NAME, ModelConfig


def _derived(config: ModelConfig) -> dict[str, int]:
    settings = config.settings
    return {
        # TorchServe ignores either of these without the other.
        "minWorkers": settings.workers or 1,
        "maxWorkers": settings.workers or 1,
        # Requests, not items: the more that arrive together, the better they sort into chunks.
        "batchSize": 64,
        # Milliseconds. At 0 a batch never holds more than two requests.
        "maxBatchDelay": 5,
        "jobQueueSize": 1024,
        # Above surehand's own deadlines, so that a late request gets a 504 and the worker lives.
        "responseTimeout": math.ceil((settings.timeout + settings.chunk_timeout) * 1.25) + 10,
        "startupTimeout": 24 * 3600,
    }


def with_torchserve_keys(config: ModelConfig) -> ModelConfig:
    """Fill in the keys that the person left out. The `workers` setting wins over theirs."""
    derived = _derived(config)
    keys = {**derived, **config.torchserve, "minWorkers": derived["minWorkers"]}
    for key in derived:
        if isinstance(keys[key], str) and keys[key].strip().isdecimal():
            keys[key] = int(keys[key])  # TorchServe would skip a quoted number.
        if type(keys[key]) is not int or not 0 <= keys[key] < 2**31:
            raise SetupError(f"{FILE_NAME}: {key} must be a whole number, not {quote(keys[key])}.")
    keys["maxWorkers"] = max(keys["maxWorkers"], keys["minWorkers"])
    # Stated even when it is open, or KServe would take minWorkers for the person's choice.
    return ModelConfig({"workers": None, **config.chosen}, config.options, keys)


def without_derived_keys(config: ModelConfig) -> ModelConfig:
    """Undo `with_torchserve_keys`, so that those keys follow any settings given later."""
    derived = _derived(config)
    own = {key: value for key, value in config.torchserve.items() if derived.get(key) != value}
    return replace(config, torchserve=own)


def model_config_text(config: ModelConfig) -> str:
    return yaml.safe_dump(config.to_document(), sort_keys=False)
