"""`surehand serve`: from its flags to the models to serve, on either server."""

from __future__ import annotations

import os
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import uvloop

from surehand.archive.lineup import Lineup
from surehand.archive.sources import Source, open_source
from surehand.cli import serve_kserve, serve_torchserve
from surehand.cli.console import say
from surehand.cli.ports import Address, listen
from surehand.errors import SetupError
from surehand.logs import log_to_stderr
from surehand.model_config import ModelConfig
from surehand.server import api_key
from surehand.server.watching import watch
from surehand.settings import check_settings


@dataclass(frozen=True)
class Serving:
    source: str
    on_torchserve: bool
    model_dir: str | None
    name: str | None
    http: Address
    grpc_port: int
    config_file: Path | None
    flags: Mapping[str, str | None]
    """The settings that have a flag of their own."""
    assignments: Sequence[str]
    is_watched: bool

    def run(self, scratch: Path) -> None:
        key = api_key.take_from_environment()
        if self.on_torchserve:
            if key or self.is_watched:
                feature = api_key.VARIABLE if key else "--watch"
                raise SetupError(f"{feature} works only on KServe. Leave out --server.")
            serve_torchserve.check_java()
        overrides = self._overrides()
        log_to_stderr(overrides.settings.log_format, overrides.settings.log_level)
        with listen(self.http, "--port") as listener:
            if self.grpc_port:
                listen(self.http._replace(port=self.grpc_port), "--grpc-port").close()
            _await_mount(Path(self.source))
            opener = partial(self._open, overrides)
            lineup = Lineup(self.source, opener, self.config_file, scratch, self.is_watched)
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

    def _overrides(self) -> ModelConfig:
        config = ModelConfig().with_environment()
        for key, value in self.flags.items():
            if value is not None:
                config = config.with_settings(check_settings({key: value}, f"--{key}"))
        return config.with_assignments(self.assignments)

    def _open(self, overrides: ModelConfig, text: str, scratch: Path) -> Source:
        source = open_source(text, self.model_dir, self.config_file, self.assignments, scratch)
        return replace(source, config=source.config.overridden_by(overrides))


def _await_mount(path: Path) -> None:
    """For an oci:// model, KServe sets this variable, and a sidecar links the folder in later."""
    if os.environ.get("MODEL_INIT_MODE") == "async" and path.is_absolute() and not path.exists():
        say(f"Waiting for {path}...")
        while not path.exists():
            time.sleep(0.2)
