"""From a register call of the management API to the archive that it names, and its settings."""

from __future__ import annotations

import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote, urlsplit

from surehand.core.errors import SetupError, quote
from surehand.core.logs import logger
from surehand.repository import storage
from surehand.repository.classic_settings import ANY_MACHINE, classic_settings_of, unused_by
from surehand.repository.multi_model import folder_inside, is_multi_model
from surehand.repository.scanner import ModelVersion
from surehand.repository.urls import redacted
from surehand.torchserve_files import defaults, startup
from surehand.torchserve_files.archive import Archive, open_for_serving
from surehand.torchserve_files.manifest import module_of
from surehand.torchserve_files.properties import Config
from surehand.torchserve_files.startup import RegisteredModel, ResolvedSetting
from surehand.torchserve_files.store import is_archive


class ArchiveNotFound(SetupError):
    """There is no such archive, or it may not be registered. The text is TorchServe's."""


class DownloadFailed(SetupError):
    pass


@dataclass(frozen=True)
class RegisterRequest:
    """TorchServe's parameters. A number below 1 means that none was given, unless it is noted."""

    url: str | None = None
    model_name: str | None = None
    handler: str | None = None
    runtime: str | None = None
    batch_size: int = 0
    max_batch_delay: int = -1
    """0 means no delay, so only a negative number means that none was given."""
    initial_workers: int | None = None
    """None stands for the config's `default_workers_per_model`, or else 0."""
    synchronous: bool = True
    response_timeout: int = 0
    startup_timeout: int = 0


class WorkerRange(NamedTuple):
    least: int
    most: int


def version_to_register(
    request: RegisterRequest, store: Path, config: Config, scratch: Path
) -> tuple[ModelVersion, WorkerRange]:
    """A URL is downloaded into `scratch`."""
    url = request.url or ""
    path = folder_inside(store, url) if is_multi_model() else _locate(url, store, config, scratch)
    if is_multi_model() and not is_archive(path):  # It is a handler's or a ready-made model's.
        count = request.initial_workers or 1
        version = ModelVersion(str(path), frozenset(), request.model_name or "")
        return version, WorkerRange(count, count)
    archive = open_for_serving(path)
    load = replace(startup.request_for(archive), alias=request.model_name or "")
    in_effect = {key: each for key, each in config.in_effect.items() if key != "model_snapshot"}
    documents = {key: each for key, each in config.json.items() if key != "model_snapshot"}
    config_without_snapshot = replace(config, in_effect=in_effect, json=documents)
    (model,) = startup.models_of(config_without_snapshot, [load], ANY_MACHINE)
    if request.handler:
        _check_handler(request.handler, archive, config)
    settings = None
    if not archive.is_surehand:
        settings = classic_settings_of(_with_parameters(model, request), config, request.handler)
        for line in unused_by(archive, model.name):
            logger.warning("%s", line)
    version = ModelVersion(str(path), frozenset(), model.name, False, settings, archive)
    return version, _workers(request, archive, config)


def _locate(url: str, store: Path, config: Config, scratch: Path) -> Path:
    if not url:
        raise ArchiveNotFound("empty url")
    if ".." in unquote(url):
        raise ArchiveNotFound(f"Relative path is not allowed in url: {url}")
    if storage.is_url(url):
        if not _is_allowed(url, config):
            raise ArchiveNotFound(f"Given URL {url} does not match any allowed URL(s)")
        try:
            return _fetch(url, scratch)
        except (SetupError, ValueError) as error:
            logger.error("%s", error)
            raise DownloadFailed(f"Failed to download archive from: {redacted(url)}") from None
    # TorchServe looks for the last part of any path in the store.
    inside = store / re.split(r"[/\\]", url.rstrip("/"))[-1]
    is_allowed = Path(url).is_absolute() and _is_allowed(f"file://{url}", config)
    for path in [Path(url), inside] if is_allowed else [inside]:
        if path != store and _exists(path):
            return path
    raise ArchiveNotFound(f"Model not found at: {url}")


def _fetch(url: str, scratch: Path) -> Path:
    if (parts := urlsplit(url)).scheme != "file":
        return Path(storage.local_path(url, scratch))
    if not _exists(path := Path(unquote(parts.path))):
        raise SetupError(f"There is nothing at {quote(str(path))}.")
    return path


def _exists(path: Path) -> bool:
    try:
        return path.is_file() or path.is_dir()
    except OSError:  # The name is too long, for example.
        return False


def _is_allowed(url: str, config: Config) -> bool:
    """Unlike TorchServe's, the default allows no URL."""
    patterns = filter(None, config.text("allowed_urls").split(","))
    try:
        return any(re.fullmatch(pattern, url, re.IGNORECASE) for pattern in patterns)
    except re.error as error:
        raise SetupError(f"allowed_urls is not a list of regular expressions: {error}.") from None


def _check_handler(handler: str, archive: Archive, config: Config) -> None:
    """TorchServe would import any module on the machine, and call any function in it."""
    if archive.is_surehand:
        raise SetupError("This archive names its own surehand.Handler. Leave out handler.")
    module = module_of(handler)
    is_own = "/" not in handler and f"{module}.py" in archive.members.sizes
    is_known = handler in (*defaults.BUILT_IN_HANDLERS, config.text("default_service_handler"))
    if not (is_own or is_known):
        raise SetupError(
            f"The handler {quote(handler)} is neither a file in the archive nor one of "
            "TorchServe's own. Pack it into the archive."
        )


def _with_parameters(model: RegisteredModel, request: RegisterRequest) -> RegisteredModel:
    """A call's batch settings win over the files', but its timeouts only over the defaults."""
    given = {"batchSize": request.batch_size} if request.batch_size > 0 else {}
    if request.max_batch_delay >= 0:
        given["maxBatchDelay"] = request.max_batch_delay
    assert model.load.archive
    timeouts = {
        "responseTimeout": request.response_timeout,
        "startupTimeout": request.startup_timeout,
    }
    for name, seconds in timeouts.items():
        stated = model.settings[name]
        is_default = stated.is_server_wide or not (stated.place or model.load.archive.yaml)
        if seconds > 0 and is_default:
            given[name] = seconds
    resolved = {name: ResolvedSetting(value, "the call") for name, value in given.items()}
    return replace(model, settings=model.settings | resolved)


def _workers(request: RegisterRequest, archive: Archive, config: Config) -> WorkerRange:
    """Worker counts in the archive's YAML win over the call's.

    `surehand pack` writes counts into every archive, so there they apply only if the call has none.
    """
    own = startup.settings_of(config, None, archive.yaml, ANY_MACHINE)
    least, most = own["minWorkers"], own["maxWorkers"]
    is_stated = least.place and not least.is_server_wide
    if is_stated and not archive.is_packed:
        return WorkerRange(least.number, most.number)
    count = request.initial_workers
    if count is None:
        count = int(config.text("default_workers_per_model", "0"))
    if count <= 0 and is_stated:
        count = archive.config.settings.workers or 1
    return WorkerRange(max(0, count), max(0, count))
