"""One model in one TorchServe worker: loading it, and answering the front end's batches."""

from __future__ import annotations

import os
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import Any, Callable

from surehand.adapters.torchserve_peers import count_workers
from surehand.adapters.torchserve_wire import Exchange
from surehand.engine.core import Engine
from surehand.engine.job import Job
from surehand.engine.loading import Loader, ModelSpec, log_load_failure
from surehand.engine.report import report_on
from surehand.errors import NotReady, RequestError, SetupError
from surehand.logs import log_to_stderr, logger
from surehand.model_config import FILE_NAME, ModelConfig, config_from_document, read_model_config
from surehand.protocol.messages import Call, Response, as_request_error, dump_json
from surehand.protocol.v2 import Endpoint

Locate = Callable[[Path], tuple[Callable[[], Any], Path]]
"""From the archive's root to its handler and its model folder."""

CONFIG_OVERRIDE = "_SUREHAND_MODEL_CONFIG"
"""`surehand serve` names a file here that stands in for the archive's own config."""

_DEFAULT_RESPONSE_TIMEOUT = 120
_SHARE_FOR_WORK = 0.9  # Of the response timeout. The rest is for decoding and encoding.
_PAUSE_PER_FAILED_SECOND = 10


class Worker:
    def __init__(self, locate: Locate) -> None:
        self._locate = locate
        self._lock = threading.Lock()
        self._loader: Loader | None = None
        self._engine: Engine | None = None
        self._response_timeout: float = _DEFAULT_RESPONSE_TIMEOUT
        self._failure = ""
        self._retry_at = 0.0

    def load(self, context: Any) -> Engine:
        if not self._loader:
            with self._lock:
                self._loader = self._loader or self._make_loader(context)
        self._engine = self._loader.engine()
        return self._engine

    def start(self, context: Any) -> None:
        """Load, and stay up if that fails: TorchServe would queue callers behind a dead worker."""
        log_to_stderr()
        started = time.monotonic()
        try:
            self.load(context)
            self._failure = ""
        except SetupError as error:
            if str(error) != self._failure:
                log_load_failure(error)
                logger.error("%s cannot serve. %s", context.model_name, error)
            self._engine, self._failure = None, str(error)
            now = time.monotonic()
            self._retry_at = now + (now - started) * _PAUSE_PER_FAILED_SECOND

    def answer(self, batch: list[dict[str, Any]], context: Any) -> list[bytes]:
        arrival = time.monotonic()
        exchanges = [Exchange(row, context, index) for index, row in enumerate(batch)]
        if len(exchanges) == 1 and exchanges[0].asks_description:
            return [self._describe()]
        if self._engine or arrival >= self._retry_at:
            self.start(context)
        engine = self._engine
        if not engine:
            error = NotReady(f"the model did not load. {self._failure}")
            return [exchange.fail(error) for exchange in exchanges]
        if getattr(context, "cl_socket", None):
            with suppress(ValueError):  # Only the main thread can own a signal.
                engine.watchdog.enable(engine.settings.chunk_timeout)
        model = Endpoint(context.model_name, engine.settings, engine.signature.interface)
        deadline = arrival + engine.settings.timeout
        opened = [_open(exchange, model, deadline) for exchange in exchanges]
        jobs = [each[1] for each in opened if not isinstance(each, RequestError)]
        engine.run(jobs, cutoff=arrival + self._response_timeout * _SHARE_FOR_WORK)
        return [_close(exchange, each) for exchange, each in zip(exchanges, opened)]

    def _make_loader(self, context: Any) -> Loader:
        properties = context.system_properties
        handler, model_dir = self._locate(Path(properties["model_dir"]))
        config = _read_config(context).with_environment()
        if running := count_workers(Path(properties["model_dir"])):
            config = config.with_settings({"workers": running})
        elif not config.settings.workers and type(config.torchserve.get("minWorkers")) is int:
            config = config.with_settings({"workers": max(1, config.torchserve["minWorkers"])})
        # A worker is never told the timeout in effect, only what its own config asked for.
        asked = config.torchserve.get("responseTimeout")
        if type(asked) is int and asked > 0:
            self._response_timeout = asked
        return Loader(ModelSpec(handler, model_dir, config), slot=properties.get("gpu_id"))

    def _describe(self) -> bytes:
        if self._engine:
            return dump_json({"loaded": True, **report_on(self._engine).summary()})
        return dump_json({"loaded": False, "error": self._failure})


def _read_config(context: Any) -> ModelConfig:
    if CONFIG_OVERRIDE in os.environ:
        return read_model_config(Path(os.environ[CONFIG_OVERRIDE]))
    return config_from_document(getattr(context, "model_yaml_config", None), FILE_NAME)


def _open(
    exchange: Exchange, model: Endpoint, deadline: float
) -> tuple[Call[Response], Job] | RequestError:
    try:
        call = exchange.decode(model)
    except Exception as error:
        return as_request_error(error)
    return call, Job(call.items, call.parameters, deadline, call.item_label)


def _close(exchange: Exchange, opened: tuple[Call[Response], Job] | RequestError) -> bytes:
    if isinstance(opened, RequestError):
        return exchange.fail(opened)
    call, job = opened
    try:
        return exchange.send(call.reply(job.result()))
    except Exception as error:
        return exchange.fail(as_request_error(error))
