"""The folder that a handler's `load` gets: where it comes from, and what in it may run code."""

from __future__ import annotations

import tempfile
from dataclasses import dataclass, field, replace
from pathlib import Path

from surehand.core.errors import SetupError
from surehand.core.logs import logger
from surehand.core.model_config import ModelConfig, config_file_in, read_model_config
from surehand.repository import hub
from surehand.repository.folders import real_folder

TRUST_OPTION = "trust_remote_code"
TRUST_FLAG = f"--set handler.{TRUST_OPTION}=true"


@dataclass(frozen=True)
class ModelFolder:
    path: Path
    is_untrusted: bool = False
    """Whether a stranger wrote the folder, as for one from the Hub."""
    snapshots: list[hub.Snapshot] = field(default_factory=list)
    """What was fetched from the Hub for it."""

    @property
    def hub_commits(self) -> dict[str, str]:
        return {each.model_id: each.commit for each in self.snapshots}

    def own_config(self) -> ModelConfig:
        """The folder's model-config.yaml. An untrusted one cannot vouch for the folder's code."""
        file = config_file_in(self.path)
        config = read_model_config(file) if file else ModelConfig()
        if not (file and self.is_untrusted):
            return config
        options = dict(config.options)
        if options.pop(TRUST_OPTION, False):
            message = "Not using %s from the model's own %s. If you trust the model, add %s."
            logger.warning(message, TRUST_OPTION, file.name, TRUST_FLAG)
        return replace(config, options=options)


def open_folder(
    text: str, scratch: Path, revision: str | None = None, untrusted: bool = False
) -> ModelFolder:
    """Open a path or a Hub id."""
    path = Path(text).expanduser()
    if hub.could_be_id(text):
        snapshot = hub.fetch(text, revision)
        return ModelFolder(_linked(snapshot, scratch), True, [snapshot])
    if path.is_dir():
        return ModelFolder(real_folder(path, scratch), untrusted)
    raise SetupError(
        f"{text} is not a folder." if path.exists() else f"There is no file or folder at {text}."
    )


def _linked(snapshot: hub.Snapshot, scratch: Path) -> Path:
    name = snapshot.model_id.rpartition("/")[2]
    return snapshot.link_into(Path(tempfile.mkdtemp(dir=scratch), name))
