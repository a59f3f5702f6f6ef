"""The TorchServe configuration that SageMaker's images derive from their environment variables."""

from __future__ import annotations

import os
from dataclasses import replace
from pathlib import Path

from surehand.core.errors import SetupError, quote
from surehand.repository.multi_model import is_multi_model
from surehand.torchserve_files import startup
from surehand.torchserve_files.keys import INT, PROPERTIES, variable_for
from surehand.torchserve_files.location import Location
from surehand.torchserve_files.properties import Config, parse_config
from surehand.torchserve_files.startup import Machine, RegisteredModel, ResolvedSetting

HANDLER = "surehand.classic.sagemaker.service"
_TIMEOUT_SECONDS = 60
# If any of these is set, the others take the defaults here, over the server-wide variables.
_MODEL_VARIABLES = {
    "batchSize": ("SAGEMAKER_TS_BATCH_SIZE", 1),
    "maxBatchDelay": ("SAGEMAKER_TS_MAX_BATCH_DELAY", 100),
    "minWorkers": ("SAGEMAKER_TS_MIN_WORKERS", 1),
    "maxWorkers": ("SAGEMAKER_TS_MAX_WORKERS", 1),
    "responseTimeout": ("SAGEMAKER_TS_RESPONSE_TIMEOUT", _TIMEOUT_SECONDS),
}


def workers_per_model() -> int:
    """0 if no variable says."""
    return _number("TS_DEFAULT_WORKERS_PER_MODEL", _number("SAGEMAKER_MODEL_SERVER_WORKERS", 0))


def as_on_sagemaker(
    model: RegisteredModel, given: Config, machine: Machine
) -> tuple[RegisteredModel, Config]:
    """Add what the variables say to a model and its config. What those already state wins."""
    config = _from_variables()
    settings = startup.settings_of(config, None, None, machine)
    if not is_multi_model() and any(name in os.environ for name, _ in _MODEL_VARIABLES.values()):
        for key, (name, default) in _MODEL_VARIABLES.items():
            settings[key] = ResolvedSetting(_number(name, default), name, Location(config.source))
    settings |= {key: each for key, each in model.settings.items() if each.place}
    in_effect = config.in_effect | given.in_effect
    return replace(model, settings=settings), replace(given, in_effect=in_effect)


def _from_variables() -> Config:
    for key, kind in PROPERTIES.items():
        if kind is INT and (name := variable_for(key)):
            _number(name, 0)
    text = f"""
        enable_envvars_config=true
        decode_input_request=false
        default_service_handler={HANDLER}
        default_response_timeout={_number("SAGEMAKER_MODEL_SERVER_TIMEOUT", _TIMEOUT_SECONDS)}
        default_workers_per_model={workers_per_model()}
    """
    config = parse_config(text.encode(), Path("SageMaker's variables"))
    config.in_effect = {key: each for key, each in config.in_effect.items() if each.value.strip()}
    return config


def _number(variable: str, default: int) -> int:
    text = os.environ.get(variable, "").strip() or str(default)
    if not INT.accepts(text):
        raise SetupError(f"{variable} must be {INT.wanted}, not {quote(text)}.")
    return int(text)
