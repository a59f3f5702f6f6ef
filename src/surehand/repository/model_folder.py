"""The folder that a handler's `load` gets: where it comes from, and what in it may run code."""

from __future__ import annotations

import tempfile
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

from surehand.core.acceleration.plan import PREPARED
from surehand.core.errors import SetupError, quote
from surehand.core.logs import logger
from surehand.core.model_config import ModelConfig, config_file_in, read_model_config
from surehand.models import catalog
from surehand.models.huggingface import peft_folders
from surehand.repository import hub, storage
from surehand.repository.folders import real_folder

TRUST_OPTION = "trust_remote_code"
TRUST_FLAG = f"--set handler.{TRUST_OPTION}=true"
# The last two go to a library unchecked, and can hold its own trust_remote_code.
_CAN_RUN_CODE = (TRUST_OPTION, "parameters", "args")


@dataclass(frozen=True)
class ModelFolder:
    path: Path
    title: str
    """What the user called it."""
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
        if ignored := [name for name in _CAN_RUN_CODE if config.options.get(name)]:
            message = "Not using %s from the model's own %s. If you trust it, give it as --config."
            logger.warning(message, " or ".join(ignored), file.name)
        options = {key: value for key, value in config.options.items() if key not in _CAN_RUN_CODE}
        return replace(config, options=options)

    def check_may_load(
        self, entries: Iterable[catalog.CatalogEntry], options: Mapping[str, object]
    ) -> None:
        """Refuse an untrusted folder if one of these handlers would run code by loading it."""
        if not self.is_untrusted or options.get(TRUST_OPTION) is True:
            return
        files = [file for each in entries for file in catalog.files_that_run_code(self.path, each)]
        # Any handler may load compiled kernels from the folder that `pack` prepares.
        for file in (*files, *self.path.glob(PREPARED)):
            raise SetupError(
                f"Loading {quote(file.name)} could run any code that the author of "
                f"{self.title} put in it. If you trust the model, add {TRUST_FLAG}."
            )

    def with_bases(self, scratch: Path, required: bool) -> ModelFolder:
        """The folder with each PEFT adapter beside its base model, which may be on the Hub."""
        snapshots = list(self.snapshots)

        def download(model_id: str, revision: str | None) -> Path:
            try:
                snapshots.append(hub.fetch(f"hf://{model_id}", revision))
            except SetupError as error:
                message = f"The adapter in {self.title} needs its base model. {error}"
                raise SetupError(message) from None
            return _linked(snapshots[-1], scratch)

        try:
            # A stranger's adapter must not choose which of this machine's models is served.
            path = peft_folders.with_bases(self.path, scratch, download, not self.is_untrusted)
        except SetupError as error:
            if required:
                raise
            logger.warning("%s", error)
            return self
        return replace(self, path=path, snapshots=snapshots)


def open_folder(
    text: str, scratch: Path, revision: str | None, untrusted: bool, options: Mapping[str, object]
) -> ModelFolder:
    """Open a path, a Hub id or a URL. `options` are those that the operator gave the handler."""
    if hub.could_be_id(text):
        snapshot = hub.fetch(text, revision, str(options.get("file", "")))
        return ModelFolder(_linked(snapshot, scratch), text, True, [snapshot])
    text = storage.local_path(text, scratch)
    path = Path(text).expanduser()
    if path.is_dir():
        return ModelFolder(real_folder(path, scratch), text, untrusted)
    raise SetupError(
        f"{text} is not a folder." if path.exists() else f"There is no file or folder at {text}."
    )


def _linked(snapshot: hub.Snapshot, scratch: Path) -> Path:
    name = snapshot.model_id.rpartition("/")[2]
    return snapshot.link_into(Path(tempfile.mkdtemp(dir=scratch), name))
