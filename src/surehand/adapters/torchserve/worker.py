"""One model in one TorchServe worker: loading it, and answering the front end's batches."""

from __future__ import annotations

import threading
import time
from collections.abc import Sequence
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import Any, Callable, Union

from surehand.adapters.torchserve.metrics import Meters, is_replacement
from surehand.adapters.torchserve.peers import count_workers
from surehand.adapters.torchserve.run_folder import run_folder
from surehand.adapters.torchserve.wire import Exchange
from surehand.core.engine.engine import Engine
from surehand.core.engine.job import Job
from surehand.core.engine.loading import Loader, ModelSpec, log_load_failure
from surehand.core.engine.model_info import model_info_of
from surehand.core.errors import NotReady, RequestError, SetupError
from surehand.core.logs import log_to_stderr, logger
from surehand.core.model_config import (
    FILE_NAME,
    ModelConfig,
    config_from_document,
    read_model_config,
)
from surehand.core.protocol.messages import (
    DecodedRequest,
    HttpResponse,
    as_request_error,
    dump_json,
)
from surehand.core.protocol.v2 import ModelMetadata
from surehand.core.telemetry.metrics import Metric

Locate = Callable[[Path], tuple[Callable[[], Any], Path]]
"""From the archive's root to its handler and its model folder."""

_Opened = Union[tuple[DecodedRequest[HttpResponse], Job], RequestError]

_STOPPING = "the server is stopping"
_SHARE_FOR_WORK = 0.9  # Of the response timeout. The rest is for decoding and encoding.
_SHARE_BEFORE_STACKS = 0.97
_PAUSE_PER_FAILED_SECOND = 10


class Worker:
    _response_timeout: float = 120  # The server's default, until the config asks for another

    def __init__(self, locate: Locate) -> None:
        self._locate = locate
        self._lock = threading.Lock()
        self._loader: Loader | None = None
        self._engine: Engine | None = None
        self._failure = ""
        self._retry_at = 0.0
        self._run = run_folder()
        self._meters: Meters | None = None

    def load(self, context: Any) -> Engine:
        if not self._loader:
            with self._lock:
                self._loader = self._loader or self._make_loader(context)
        self._engine = self._loader.engine()
        return self._engine

    def start(self, context: Any) -> None:
        """Load, and stay up if that fails: TorchServe would queue callers behind a dead worker."""
        if not self._meters:
            log_to_stderr()
            self._meters = Meters(context)
            if self._is_replacement():
                self._meters.measure(Metric.RESTARTS_TOTAL, 1, "unknown")
        started = time.monotonic()
        try:
            engine = self.load(context)
            if engine.observer is not self._meters:
                engine.observer = self._meters
                self._meters.measure(Metric.LOADS_TOTAL, 1, "ok")
                self._meters.send()
            self._failure = ""
        except SetupError as error:
            self._meters.measure(Metric.LOADS_TOTAL, 1, "failed")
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
        with self._run.batch() if self._run else nullcontext(True) as is_open:
            if self._engine or arrival >= self._retry_at:
                self.start(context)
            opened: Sequence[_Opened]
            if is_open and self._engine:
                opened = self._work(self._engine, exchanges, context, arrival)
            else:
                why = f"the model did not load. {self._failure}" if is_open else _STOPPING
                opened = [NotReady(why)] * len(exchanges)
            closed = [_close(exchange, each) for exchange, each in zip(exchanges, opened)]
        assert self._meters
        for exchange, (_, error) in zip(exchanges, closed):
            exchange.stats.end(context.model_name, error, self._meters.measure)
        if any(error for _, error in closed):
            self._meters.send()
        return [body for body, _ in closed]

    def _work(
        self, engine: Engine, exchanges: list[Exchange], context: Any, arrival: float
    ) -> list[_Opened]:
        settings, allowed = engine.settings, self._response_timeout
        if self._owns_process(context):
            with suppress(ValueError):  # Only the main thread can own a signal.
                engine.watchdog.enable(settings.chunk_timeout)
        model = ModelMetadata(context.model_name, settings, engine.signature.interface)
        opened = [_open(exchange, model, arrival + settings.timeout) for exchange in exchanges]
        jobs = [each[1] for each in opened if not isinstance(each, RequestError)]
        may_be_killed = allowed <= settings.timeout + settings.chunk_timeout
        left = max(arrival + allowed * _SHARE_BEFORE_STACKS - time.monotonic(), 0.001)
        with engine.watchdog.stacks_after(left) if may_be_killed else nullcontext():
            engine.run(jobs, cutoff=arrival + allowed * _SHARE_FOR_WORK)
        return opened

    def _make_loader(self, context: Any) -> Loader:
        root = Path(context.system_properties["model_dir"])
        handler, model_dir = self._locate(root)
        config = self._configure(context, root)
        if self._meters:
            log_to_stderr(config.settings.log_format, config.settings.log_level)
        # A worker is never told the timeout in effect, only what its own config asked for.
        asked = config.torchserve.get("responseTimeout")
        if type(asked) is int and asked > 0:
            self._response_timeout = asked
        return Loader(ModelSpec(handler, model_dir, config), slot=self._slot(context))

    def _configure(self, context: Any, root: Path) -> ModelConfig:
        config = self._read_config(context, root).with_environment()
        if running := self._count_workers(root):
            return config.with_settings({"workers": running})
        if not config.settings.workers and type(config.torchserve.get("minWorkers")) is int:
            return config.with_settings({"workers": max(1, config.torchserve["minWorkers"])})
        return config

    def _describe(self) -> bytes:
        if self._engine:
            return dump_json({"loaded": True, **model_info_of(self._engine).summary()})
        return dump_json({"loaded": False, "error": self._failure})

    # The rest is what Multi Model Server does another way.

    def _read_config(self, context: Any, root: Path) -> ModelConfig:
        if self._run:
            return read_model_config(self._run.config_file(context.model_name))
        return config_from_document(getattr(context, "model_yaml_config", None), FILE_NAME)

    def _count_workers(self, root: Path) -> int:
        return count_workers(root)

    def _slot(self, context: Any) -> int | None:
        slot: int | None = context.system_properties.get("gpu_id")
        return slot

    def _owns_process(self, context: Any) -> bool:
        return bool(getattr(context, "cl_socket", None))

    def _is_replacement(self) -> bool:
        return is_replacement()


def _open(exchange: Exchange, model: ModelMetadata, deadline: float) -> _Opened:
    try:
        call = exchange.decode(model)
    except Exception as error:
        return as_request_error(error)
    exchange.stats.items = len(call.items)
    return call, Job(call.items, call.parameters, deadline, call.item_label, exchange.stats)


def _close(exchange: Exchange, opened: _Opened) -> tuple[bytes, RequestError | None]:
    if isinstance(opened, RequestError):
        return exchange.fail(opened), opened
    call, job = opened
    try:
        return exchange.send(call.reply(job.result())), None
    except Exception as error:
        return _close(exchange, as_request_error(error))
