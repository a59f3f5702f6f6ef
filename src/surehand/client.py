"""Call a handler in-process, through the engine that the servers use."""

from __future__ import annotations

import asyncio
import copy
import json
import os
import time
from collections.abc import Generator, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any, Generic, TypeVar

from surehand.core.engine.loading import Loader, ModelSpec
from surehand.core.engine.model_calls import CALL_LABEL
from surehand.core.engine.scheduler import Job
from surehand.core.errors import (
    RequestError,
    SetupError,
    UnknownModel,
    suggest,
)
from surehand.core.model_config import config_from_arguments
from surehand.core.paths import real_path
from surehand.core.protocol.messages import check_item_count, dump_json
from surehand.core.telemetry import ID_HEADER, RequestStats, request_id
from surehand.handler import Handler

_Handler = TypeVar("_Handler", bound=Handler)


class Client(Generic[_Handler]):
    """Loads and warms up `handler` at once, or raises `SetupError`.

    `config` is a `model-config.yaml`. `options` and `settings` override its two sections. `models`
    has a client for each name that the handler gives to `surehand.call`.

    Calls from several threads enter the handler's plain hooks one at a time, and may share chunks.
    """

    def __init__(
        self,
        handler: type[_Handler],
        model_dir: str | os.PathLike[str] = ".",
        *,
        config: str | os.PathLike[str] | None = None,
        options: Mapping[str, Any] | None = None,
        models: Mapping[str, Client[Any]] | None = None,
        **settings: Any,
    ) -> None:
        if isinstance(handler, (str, os.PathLike)):
            raise SetupError("Client takes a subclass of Handler, and runs it in this process.")
        if not all(isinstance(each, Client) for each in (models or {}).values()):
            raise SetupError("Client: models must map each name to a Client.")
        chosen = config_from_arguments(config, options, settings, "Client")
        chosen = chosen.with_settings({"error_details": True})  # There is no remote caller.
        self._engine = Loader(
            ModelSpec(lambda: handler, real_path(Path(model_dir)), chosen)
        ).engine()
        threads = ThreadPoolExecutor(self._engine.settings.max_concurrency, "call")
        self._engine.call_model = partial(_call_model, dict(models or {}), threads)
        self._headers: dict[str, str] = {}
        self.handler: _Handler = self._engine.handler

    def predict(self, items: Iterable[Any], /, **parameters: Any) -> list[Any]:
        """Send one request, and return its answers as a caller would decode them from JSON.

        A failure raises `RequestError`, with the `status` and `code` that a server would send.
        """
        answers: list[Any] = json.loads(dump_json(self._run(self._job(items, parameters))))
        return answers

    def predict_each(self, items: Iterable[Any], /, **parameters: Any) -> list[Any]:
        """Like `predict`, but an item that fails has a `RequestError` in place of its answer."""
        job = self._job(items, parameters)
        job.fails_items = True
        return [
            each if isinstance(each, RequestError) else json.loads(dump_json(each))
            for each in self._run(job)
        ]

    def stream(self, item: Any, /, **parameters: Any) -> Generator[Any, None, None]:
        """Send one item, and yield its pieces. Closing the iterator frees the model.

        A failure raises `RequestError`. If the handler cannot stream, its answer is the one piece.
        """
        job = self._job([item], parameters)
        job.streams = True
        try:
            for _ in chain(self._engine.steps([job]), [None]):
                while pieces := job.take_pieces():
                    yield from (json.loads(dump_json(piece)) for _, piece in pieces)
            job.result()
        finally:
            self._engine.abandon(job)

    def with_headers(self, headers: Mapping[str, str]) -> Client[_Handler]:
        """Return a client of the same loaded model, whose requests also have these headers."""
        client = copy.copy(self)
        client._headers = {**self._headers, **{k.lower(): v for k, v in headers.items()}}
        return client

    def _job(self, items: Iterable[Any], parameters: Mapping[str, Any]) -> Job:
        if isinstance(items, (str, bytes, Mapping)):
            raise TypeError("Client.predict takes a list of items. Put a single one in a list.")
        stats = RequestStats(
            request_id(self._headers.get(ID_HEADER)), request_headers=self._headers
        )
        deadline = time.monotonic() + self._engine.settings.timeout
        return Job(list(items), parameters, deadline, stats=stats)

    def _run(self, job: Job) -> list[Any]:
        check_item_count(len(job.items), self._engine.settings)
        self._engine.run([job])
        return job.result()


async def _call_model(
    models: Mapping[str, Client[Any]],
    threads: ThreadPoolExecutor,
    caller: Job,
    model: str,
    items: list[Any],
    parameters: dict[str, Any],
) -> bytes:
    if model not in models:
        advice = (
            suggest(model, models) if models else "Give it to Client, as models={NAME: client}."
        )
        raise UnknownModel(f"the Client has no such model. {advice}")
    client = models[model]
    job = client._job(items, parameters)
    job.deadline, job.item_label = min(job.deadline, caller.deadline), CALL_LABEL
    job.stats = RequestStats(caller.stats.id, request_headers=caller.stats.request_headers)
    try:
        return dump_json(
            await asyncio.get_running_loop().run_in_executor(threads, client._run, job)
        )
    finally:
        job.deadline = 0  # If the call was cancelled, this ends the job at its engine's next step.
