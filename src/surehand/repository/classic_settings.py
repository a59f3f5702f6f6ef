"""From what TorchServe would do with a classic archive to surehand's own settings."""

from __future__ import annotations

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from surehand.adapters.torchserve.wire import MAX_MESSAGE_BYTES
from surehand.core.errors import SetupError
from surehand.core.model_config import ModelConfig
from surehand.core.settings import Settings
from surehand.torchserve_files import startup
from surehand.torchserve_files.archives import Archive
from surehand.torchserve_files.config import Config
from surehand.torchserve_files.layout import CONFIG_NAME, file_named
from surehand.torchserve_files.members import MANIFEST
from surehand.torchserve_files.registration import Registration
from surehand.torchserve_files.source import SourceFile
from surehand.torchserve_files.startup import Machine, Model
from surehand.torchserve_files.unsupported import Unsupported, unsupported_in

ANY_MACHINE = Machine(cores=1, gpus=0, memory=0)
"""It decides only the workers that nobody stated, and those are left to surehand's default."""
_WEEK = 7 * 24 * 3600


@dataclass(frozen=True)
class ClassicSettings:
    registration: Registration
    settings: tuple[tuple[str, Any], ...]

    def overridden_by(self, config: ModelConfig) -> tuple[Registration, ModelConfig]:
        """What follows from other settings is worked out last, so that it follows `--set` too."""
        config = replace(config, chosen={**dict(self.settings), **config.chosen})
        settings = config.settings
        workers = settings.workers or 1  # Counting the GPUs would import torch here.
        following = {
            "max_queue": self.registration.job_queue_size + workers * settings.max_batch_size,
            # TorchServe does not count the wait in the queue, and finding a hang can take two.
            "timeout": max(Settings.timeout, min(_WEEK, 3 * config.chosen["chunk_timeout"])),
        }
        registration = replace(self.registration, batch_size=settings.max_batch_size)
        return registration, replace(config, chosen={**following, **config.chosen})


def no_config() -> Config:
    return Config(SourceFile(CONFIG_NAME))


def refusal(path: Path, found: list[Unsupported]) -> SetupError:
    needs = ", and ".join(dict.fromkeys(each.what for each in found))
    cure = found[0].cure
    return SetupError(f"{path} needs {needs}, which surehand lacks. {cure[0].upper()}{cure[1:]}.")


def terms_alone(archive: Archive) -> ClassicSettings:
    config = no_config()
    (model,) = startup.models_of(config, [startup.load_alone(archive)], ANY_MACHINE)
    return terms_of(model, config)


def terms_of(model: Model, config: Config) -> ClassicSettings:
    archive = model.load.archive
    assert archive
    if found := list(unsupported_in(archive)):
        raise refusal(archive.path, found)
    handler = archive.text("handler") or config.text("default_service_handler")
    if not handler and not archive.manifest:
        raise SetupError(f"{archive.path} has no {MANIFEST}, so it is not a model archive.")
    if not handler:
        raise SetupError(f"{archive.path} names no handler in its manifest. Pack it again.")

    def number(name: str, default: int, least: int = 1) -> int:
        """A snapshot can hold a zero with which TorchServe would answer nothing."""
        value = model.settings[name].number
        return value if value >= least else default

    registration = Registration(
        handler,
        number("batchSize", Registration.batch_size),
        number("maxBatchDelay", Registration.max_batch_delay, least=0),
        number("startupTimeout", Registration.startup_timeout),
        number("jobQueueSize", Registration.job_queue_size),
        config.text("service_envelope"),
        config.text("decode_input_request", "true") == "true",
        config.is_on("limit_max_image_pixels", default=True),
        _metrics_config(config),
    )
    settings: dict[str, Any] = {
        "max_batch_size": registration.batch_size,
        "chunk_timeout": min(_WEEK, number("responseTimeout", 120)),
        "max_body_bytes": max(1, int(config.text("max_request_size", str(MAX_MESSAGE_BYTES)))),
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
    return found.resolve() if found else None
