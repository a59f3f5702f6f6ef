"""Translating a classic archive's TorchServe configuration into surehand's settings.

This includes what `serve` refuses in that configuration, and what it warns that it does not use.
"""

from __future__ import annotations

import codecs
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from surehand.core.errors import SetupError, quote
from surehand.core.model_config import ModelConfig
from surehand.core.settings import MAX_TIMEOUT_SECONDS, Settings
from surehand.repository.dependencies import missing_requirements
from surehand.repository.sagemaker_settings import as_on_sagemaker
from surehand.torchserve_files import defaults, startup
from surehand.torchserve_files.archive import Archive
from surehand.torchserve_files.gson import BadJson
from surehand.torchserve_files.keys import ENVELOPE, INT, PROPERTIES
from surehand.torchserve_files.layout import CONFIG_NAME, file_named
from surehand.torchserve_files.location import Location, SourceFile, read_file
from surehand.torchserve_files.members import MANIFEST
from surehand.torchserve_files.properties import VARIABLE, Config, parse_config
from surehand.torchserve_files.registration import BY_ROUTE, Registration
from surehand.torchserve_files.startup import SETTINGS, Machine, RegisteredModel, versions_in
from surehand.torchserve_files.unsupported import Unsupported, unsupported_in

ANY_MACHINE = Machine(cores=1, gpus=0, memory=0)
"""The machine affects only an unstated worker count, for which surehand uses its own default."""


@dataclass(frozen=True)
class ClassicSettings:
    """What TorchServe's configuration means for one classic archive on the built-in server."""

    registration: Registration
    settings: tuple[tuple[str, Any], ...]

    def overridden_by(self, config: ModelConfig) -> tuple[Registration, ModelConfig]:
        """Apply `config` on top. The queue and the timeout are derived last, to follow `--set`."""
        config = replace(config, chosen={**dict(self.settings), **config.chosen})
        settings = config.settings
        workers = settings.workers or 1  # Counting the GPUs would import torch here.
        derived = {
            "max_queue": self.registration.job_queue_size + workers * settings.max_batch_size,
            # TorchServe's timeout excludes queueing, and detecting a hang can take two of them.
            "timeout": max(
                Settings.timeout, min(MAX_TIMEOUT_SECONDS, 3 * config.chosen["chunk_timeout"])
            ),
        }
        registration = replace(self.registration, batch_size=settings.max_batch_size)
        return registration, replace(config, chosen={**derived, **config.chosen})


def no_config() -> Config:
    return Config(SourceFile(CONFIG_NAME))


def unsupported_error(path: Path, found: list[Unsupported]) -> SetupError:
    needs = ", and ".join(dict.fromkeys(each.what for each in found))
    remedy = found[0].remedy[0].upper() + found[0].remedy[1:]
    return SetupError(f"{path} needs {needs}, which surehand lacks. {remedy}.")


def default_classic_settings(archive: Archive) -> ClassicSettings:
    config = no_config()
    (model,) = startup.models_of(config, [startup.request_for(archive)], ANY_MACHINE)
    return classic_settings_of(model, config)


def classic_settings_of(
    model: RegisteredModel, config: Config, handler: str | None = None
) -> ClassicSettings:
    """`handler` takes the place of the manifest's."""
    archive = model.load.archive
    assert archive
    if found := list(unsupported_in(archive)):
        raise unsupported_error(archive.path, found)
    if archive.is_sagemaker and not (handler or config.text("default_service_handler")):
        model, config = as_on_sagemaker(model, config, ANY_MACHINE)
    handler = handler or archive.manifest.text("handler") or config.text("default_service_handler")
    if not handler and not archive.manifest.root:
        raise SetupError(f"{archive.path} has no {MANIFEST}, so it is not a model archive.")
    if not handler:
        raise SetupError(f"{archive.path} names no handler in its manifest. Pack it again.")

    def number(name: str, least: int = 1) -> int:
        """A setting, or its default if a snapshot gives a zero that would stop all answers."""
        value = model.settings[name].number
        return value if value >= least else defaults.MODEL_SETTINGS[name]

    continuous = archive.yaml.fields.get("continuousBatching") if archive.yaml else None
    registration = Registration(
        handler,
        number("batchSize"),
        number("maxBatchDelay", least=0),
        number("startupTimeout"),
        number("jobQueueSize"),
        config.text("service_envelope"),
        config.text("decode_input_request", "true") == "true",
        config.is_on("limit_max_image_pixels", default=True),
        _metrics_config(config),
        is_continuous=bool(continuous and continuous.value is True),
    )
    settings: dict[str, Any] = {
        "max_batch_size": registration.batch_size,
        "chunk_timeout": min(MAX_TIMEOUT_SECONDS, number("responseTimeout")),
        "max_body_bytes": max(
            1, int(config.text("max_request_size", str(defaults.MAX_REQUEST_SIZE)))
        ),
    }
    if (workers := model.settings["minWorkers"]).place and workers.number > 0:
        settings["workers"] = workers.number
    device = archive.yaml.fields.get("deviceType") if archive.yaml else None
    if config.text("number_of_gpu") == "0" or (device and str(device.value).lower() == "cpu"):
        settings["device"] = "cpu"
    return ClassicSettings(registration, tuple(settings.items()))


def _metrics_config(config: Config) -> Path | None:
    stated, path = config.text("metrics_config"), config.source.path
    found = file_named(stated, path) if stated and path else None
    return found.absolute() if found else None


_KEYS_IN_USE = """load_models models model_snapshot default_workers_per_model
    default_response_timeout default_startup_timeout job_queue_size max_request_size number_of_gpu
    service_envelope decode_input_request limit_max_image_pixels
    default_service_handler""".split()  # noqa: SIM905
_ADDRESSES = ("inference_address", "management_address", "metrics_address")
_PORTS = ("grpc_inference_address", "grpc_inference_port")
_WHERE_TO_LISTEN = "Give --host, --port, --management-port, --metrics-port and --grpc-port instead."
_UNUSED = {
    "enable_model_api": "only --enable-model-api turns on the model API",
    "cors_allowed_origin": "only --cors-origin turns on CORS",
    "blacklist_env_vars": "workers see those variables. Unset them",
    "plugins_path": "Java plugins do not run",
    "cpu_launcher_enable": "workers are not pinned to cores. Use --set threads=N",
    "ipex_enable": "handlers are not told of it. Set TS_IPEX_ENABLE=true",
    "number_of_gpu": "workers go round every visible GPU. Set CUDA_VISIBLE_DEVICES",
}
_UNUSED_IN_YAML = {
    "clientTimeoutInMills": "the deadline is --timeout",
    "useJobTicket": "requests wait for a worker. Use --set max_queue=N",
}


def read_properties(path: Path) -> Config:
    if not path.is_file():
        raise SetupError(f"There is no config file at {path}.")
    content = read_file(path).removeprefix(codecs.BOM_UTF8)
    config = parse_config(content, path, substitute=True)
    if not config.is_readable:
        raise _config_error(config.bad_escape or Location(config.source), "Java cannot read it")
    for key in filter(config.in_effect.__contains__, _KEYS_IN_USE):
        entry, document = config.in_effect[key], config.json.get(key)
        kind = PROPERTIES[key]
        if variable := VARIABLE.search(entry.value):
            raise _config_error(entry.key, f"{key} needs the unset variable {quote(variable[1])}")
        if isinstance(document, BadJson):
            raise _config_error(entry.key, f"{key} is not valid JSON: {document}")
        is_valid = kind.accepts(entry.value) or (kind, entry.value) == (ENVELOPE, BY_ROUTE)
        if kind in (INT, ENVELOPE) and not is_valid:
            problem = f"{entry.key.text} must be {kind.wanted}, not {quote(entry.value)}"
            raise _config_error(entry.key, problem)
    return config


def _config_error(place: Location, problem: str) -> SetupError:
    where = place.source.name + (f", line {place.line}" if place.line and place.source.path else "")
    return SetupError(f"{where}: {problem}. `surehand check` says how to mend it.")


def unused_in(config: Config) -> Iterator[str]:
    """Warn of unused keys that a deployment may depend on. JVM tuning keys get no warning."""
    if given := [key for key in (*_ADDRESSES, *_PORTS) if key in config.in_effect]:
        yield f"Not using {', '.join(given)}. {_WHERE_TO_LISTEN}"
    if not config.is_on("disable_token_authorization"):
        yield "Not asking for TorchServe's tokens. To ask for a key, set SUREHAND_API_KEY."
    schemes = (config.text(key).lower().partition(":")[0] for key in _ADDRESSES)
    if "https" in schemes or config.is_on("enable_grpc_ssl"):
        yield "Not using the config's TLS settings: only --tls-cert and --tls-key turn on TLS."
    for key, instead in _UNUSED.items():
        if config.text(key).lower() not in ("", "false", "0"):
            yield f"Not using {key}: {instead}."
    stated, path = config.text("metrics_config"), config.source.path
    if stated and path and not file_named(stated, path):
        yield f"Not using metrics_config: there is no file at {quote(stated)}."


def unmatched_in(config: Config, models: list[RegisteredModel]) -> Iterator[str]:
    """Warn of entries in `models` that match no loaded model, which TorchServe ignores silently."""
    loaded = {(model.name, model.version) for model in models}
    for name, version, _ in versions_in(config.root("models")):
        if (name, version) not in loaded:
            yield f"Not using {quote(name)} {quote(version)} of models: no such model is loaded."


def unused_by(archive: Archive, name: str) -> Iterator[str]:
    fields = archive.yaml.fields if archive.yaml else {}
    for key, instead in _UNUSED_IN_YAML.items():
        if key in fields and fields[key].value:
            yield f"Not using {key} of {name}: {instead}."
    for key in filter(fields.__contains__, SETTINGS):
        if type(fields[key].value) is not int:
            yield f"Not using {key} of {name}: as for TorchServe, it must be a plain whole number."
    listing = archive.members.read(archive.requirements_file)
    if missing := missing_requirements(listing or b""):
        yield f"surehand runs no pip, and {name} requires {', '.join(missing)}. Install them."
