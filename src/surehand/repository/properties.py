"""What `serve` refuses in a `config.properties`, and what it leaves unused."""

from __future__ import annotations

import codecs
from collections.abc import Iterator
from pathlib import Path

from surehand.core.errors import SetupError, quote
from surehand.packaging.requirements import not_installed
from surehand.torchserve_files.archives import Archive
from surehand.torchserve_files.config import VARIABLE, Config, parse_config
from surehand.torchserve_files.gson import BadJson
from surehand.torchserve_files.keys import ENVELOPE, INT, PROPERTIES
from surehand.torchserve_files.layout import file_named
from surehand.torchserve_files.registration import BY_ROUTE
from surehand.torchserve_files.source import Location, read_file
from surehand.torchserve_files.startup import SETTINGS, Model, versions_in

_HONOURED = """load_models models model_snapshot default_workers_per_model default_response_timeout
    default_startup_timeout job_queue_size max_request_size number_of_gpu service_envelope
    decode_input_request limit_max_image_pixels default_service_handler""".split()  # noqa: SIM905
_ADDRESSES = ("inference_address", "management_address", "metrics_address")
_PORTS = ("grpc_inference_address", "grpc_inference_port")
_WHERE_TO_LISTEN = "All routes are on --port, and on loopback alone unless --host says otherwise."
_UNUSED = {
    "enable_model_api": "models cannot be registered or deleted. Use --watch",
    "cors_allowed_origin": "no CORS headers are sent. Add them in a proxy",
    "blacklist_env_vars": "workers see those variables. Unset them",
    "plugins_path": "Java plugins do not run",
    "cpu_launcher_enable": "workers are not pinned to cores. Use --set threads=N",
    "ipex_enable": "handlers are not told of it. Set TS_IPEX_ENABLE=true",
    "number_of_gpu": "workers go round every visible GPU. Set CUDA_VISIBLE_DEVICES",
}
_UNUSED_IN_YAML = {
    "deviceIds": "workers go round every visible GPU. Use --set device=cuda:N",
    "clientTimeoutInMills": "the deadline is --timeout",
    "useJobTicket": "requests wait for a worker. Use --set max_queue=N",
}


def read_properties(path: Path) -> Config:
    if not path.is_file():
        raise SetupError(f"There is no config file at {path}.")
    content = read_file(path).removeprefix(codecs.BOM_UTF8)
    config = parse_config(content, path, fills_in=True)
    if not config.is_readable:
        raise _refusal(config.bad_escape or Location(config.source), "Java cannot read it")
    for key in filter(config.in_effect.__contains__, _HONOURED):
        entry, document = config.in_effect[key], config.json.get(key)
        kind = PROPERTIES[key]
        if variable := VARIABLE.search(entry.value):
            raise _refusal(entry.key, f"{key} needs the unset variable {quote(variable[1])}")
        if isinstance(document, BadJson):
            raise _refusal(entry.key, f"{key} is not valid JSON: {document}")
        is_valid = kind.accepts(entry.value) or (kind, entry.value) == (ENVELOPE, BY_ROUTE)
        if kind in (INT, ENVELOPE) and not is_valid:
            problem = f"{entry.key.text} must be {kind.wanted}, not {quote(entry.value)}"
            raise _refusal(entry.key, problem)
    return config


def _refusal(place: Location, problem: str) -> SetupError:
    where = place.source.name + (f", line {place.line}" if place.line and place.source.path else "")
    return SetupError(f"{where}: {problem}. `surehand check` says how to mend it.")


def unused_in(config: Config) -> Iterator[str]:
    """Only what a deployment may depend on. Keys that tune the JVM go without a word."""
    if given := [key for key in (*_ADDRESSES, *_PORTS) if key in config.in_effect]:
        yield f"Not using {', '.join(given)}. {_WHERE_TO_LISTEN}"
    if not config.is_on("disable_token_authorization"):
        yield "Not asking for TorchServe's tokens. To ask for a key, set SUREHAND_API_KEY."
    schemes = (config.text(key).lower().partition(":")[0] for key in _ADDRESSES)
    if "https" in schemes or config.is_on("enable_grpc_ssl"):
        yield "Not using TLS: surehand speaks plain HTTP and gRPC. Put a proxy in front of it."
    for key, instead in _UNUSED.items():
        if config.text(key).lower() not in ("", "false", "0"):
            yield f"Not using {key}: {instead}."
    stated, path = config.text("metrics_config"), config.source.path
    if stated and path and not file_named(stated, path):
        yield f"Not using metrics_config: there is no file at {quote(stated)}."


def unmatched_in(config: Config, models: list[Model]) -> Iterator[str]:
    """TorchServe passes over these in silence."""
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
    listing = archive.members.read(archive.text("requirementsFile"))
    if missing := not_installed(listing or b""):
        yield f"surehand runs no pip, and {name} requires {', '.join(missing)}. Install them."
