"""`surehand serve`: from its flags to the models to serve, on either server."""

from __future__ import annotations

import os
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import uvloop

from surehand.cli import serve_kserve, serve_torchserve
from surehand.cli.console import say
from surehand.cli.ports import Address, listen
from surehand.core.errors import SetupError
from surehand.core.logs import log_to_stderr
from surehand.core.model_config import ModelConfig, read_model_config
from surehand.core.settings import check_settings
from surehand.repository.archive_set import ModelVersion
from surehand.repository.model_repository import ModelRepository
from surehand.repository.sources import ModelSource, from_archive, open_source
from surehand.repository.watcher import watch
from surehand.server import auth
from surehand.torchserve_files.layout import is_a_config


@dataclass(frozen=True)
class Serving:
    source: str
    on_torchserve: bool
    model_dir: str | None
    name: str | None
    http: Address
    grpc_port: int
    config_file: Path | None
    """A model-config.yaml or a config.properties."""
    flags: Mapping[str, str | None]
    """The settings that have a flag of their own."""
    assignments: Sequence[str]
    is_watched: bool

    def run(self, scratch: Path) -> None:
        key = auth.take_from_environment()
        if self.on_torchserve:
            if key or self.is_watched:
                feature = auth.VARIABLE if key else "--watch"
                raise SetupError(f"{feature} works only on KServe. Leave out --server.")
            serve_torchserve.check_java()
        overrides = self.overrides()
        log_to_stderr(overrides.settings.log_format, overrides.settings.log_level)
        with listen(self.http, "--port") as listener:
            if self.grpc_port:
                listen(self.http._replace(port=self.grpc_port), "--grpc-port").close()
            _await_mount(Path(self.source))
            lineup = self.lineup(scratch, overrides)
            opened = lineup.open_all(self.name)
            sources = list(opened.values())
            log_to_stderr(
                sources[0].config.settings.log_format, sources[0].config.settings.log_level
            )
            if self.on_torchserve:
                serve_torchserve.serve(sources, listener, self.grpc_port, scratch)
            else:
                watching = partial(watch, lineup, opened) if self.is_watched else None
                # It sends all of a turn's writes to a socket at once, unlike asyncio's own loop.
                uvloop.run(serve_kserve.serve(sources, listener, self.grpc_port, key, watching))

    def lineup(self, scratch: Path, overrides: ModelConfig) -> ModelRepository:
        opener = partial(self._open, overrides)
        properties = None if self._yaml else self.config_file
        return ModelRepository(
            self.source, opener, self._yaml, properties, scratch, self.is_watched
        )

    def overrides(self) -> ModelConfig:
        config = ModelConfig().with_environment()
        for key, value in self.flags.items():
            if value is not None:
                config = config.with_settings(check_settings({key: value}, f"--{key}"))
        return config.with_assignments(self.assignments)

    @property
    def _yaml(self) -> Path | None:
        file = self.config_file
        return None if file and is_a_config(file) else file

    def _open(self, overrides: ModelConfig, entry: ModelVersion, scratch: Path) -> ModelSource:
        if not entry.archive:
            source = open_source(
                entry.source, self.model_dir, self._yaml, self.assignments, scratch
            )
            return replace(source, config=source.config.overridden_by(overrides))
        if self.model_dir:
            raise SetupError(f"--model-dir goes with a handler file, and {self.source} is not one.")
        config = read_model_config(self._yaml) if self._yaml else ModelConfig()
        source = from_archive(entry.archive, config.overridden_by(overrides), scratch, entry.terms)
        if self.on_torchserve:
            source.refuse_classic("--server torchserve", "Run torchserve itself, or leave that out")
        return source


def _await_mount(path: Path) -> None:
    """For an oci:// model, KServe sets this variable, and a sidecar links the folder in later."""
    if os.environ.get("MODEL_INIT_MODE") == "async" and path.is_absolute() and not path.exists():
        say(f"Waiting for {path}...")
        while not path.exists():
            time.sleep(0.2)
