"""Call a handler in-process, through the engine that the servers use."""

from __future__ import annotations

import json
import os
import time
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, Generic, TypeVar

from surehand.core.engine.loading import Loader, ModelSpec
from surehand.core.engine.scheduler import Job
from surehand.core.errors import RequestError, SetupError
from surehand.core.model_config import config_from_arguments
from surehand.core.paths import real_path
from surehand.core.protocol.messages import check_item_count, dump_json
from surehand.handler import Handler

__all__ = ["Client", "RequestError", "SetupError"]

_Handler = TypeVar("_Handler", bound=Handler)


class Client(Generic[_Handler]):
    """Loads and warms up `handler` at once, or raises `SetupError`.

    `config` is a `model-config.yaml`. `options` and `settings` override its two sections.
    """

    def __init__(
        self,
        handler: type[_Handler],
        model_dir: str | os.PathLike[str] = ".",
        *,
        config: str | os.PathLike[str] | None = None,
        options: Mapping[str, Any] | None = None,
        **settings: Any,
    ) -> None:
        chosen = config_from_arguments(config, options, settings, "Client")
        self._engine = Loader(
            ModelSpec(lambda: handler, real_path(Path(model_dir)), chosen)
        ).engine()
        self.handler: _Handler = self._engine.handler

    def predict(self, items: Iterable[Any], /, **parameters: Any) -> list[Any]:
        """Send one request, and return its answers as a caller would decode them from JSON.

        A failure raises `RequestError`, with the `status` and `code` that a server would send.
        Calls from several threads enter the handler one at a time, and may share chunks.
        """
        if isinstance(items, (str, bytes, Mapping)):
            raise TypeError("Client.predict takes a list of items. Put a single one in a list.")
        settings = self._engine.settings
        job = Job(list(items), parameters, time.monotonic() + settings.timeout)
        check_item_count(len(job.items), settings)
        self._engine.run([job])
        answers: list[Any] = json.loads(dump_json(job.result()))
        return answers
