"""Loads a model and answers batches in a worker of TorchServe or of Multi Model Server."""

from __future__ import annotations

import copy
import os
import sys
import threading
import time
from contextlib import nullcontext, suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Callable

from surehand.adapters.http_calls import HttpCalls
from surehand.adapters.mms import is_forked, lay_out, preload_slot
from surehand.adapters.torchserve.batching import Batches, ContinuousBatches, WholeBatches
from surehand.adapters.torchserve.idle_timer import IdleTimer
from surehand.adapters.torchserve.metrics import MetricsObserver
from surehand.adapters.torchserve.reply import Reply
from surehand.adapters.torchserve.run_folder import run_folder
from surehand.core.devices.resources import usable_cores
from surehand.core.engine.audit import PAUSE_AFTER_DEATH_SECONDS
from surehand.core.engine.engine import Engine
from surehand.core.engine.loading import Loader, ModelSpec, log_load_failure
from surehand.core.engine.model_info import model_info_of
from surehand.core.errors import NotReady, SetupError, not_loaded
from surehand.core.logs import log_to_stderr, logger
from surehand.core.model_config import (
    FILE_NAME,
    ModelConfig,
    config_from_document,
    read_model_config,
)
from surehand.core.protocol.messages import dump_json
from surehand.core.protocol.v2 import ModelMetadata
from surehand.core.telemetry import Metric

Locate = Callable[[Path], tuple[Callable[[], Any], Path]]
"""A function that takes the archive's root and returns its handler and its model folder."""

_STOPPING = "the server is stopping"
# The engine gets this share of the response timeout. The rest is for decoding and encoding.
_SHARE_FOR_WORK = 0.9
_SHARE_BEFORE_STACKS = 0.97
_PAUSE_PER_FAILED_SECOND = 10

_BETWEEN_FORKS_SECONDS = 0.25


class Worker:
    # This is the server's default, which the model's config may change.
    _response_timeout: float = 120

    def __init__(self, locate: Locate) -> None:
        self._locate = locate
        self._lock = threading.Lock()
        self._loader: Loader | None = None
        self._engine: Engine | None = None
        self._failure = SetupError()
        self._error_details = False
        self._retry_at = 0.0
        self._run_folder = run_folder()
        self._metrics: MetricsObserver | None = None
        self._batches: Batches | None = None
        self._idle_timer = IdleTimer()
        self._audit_from = 0.0

    def load(self, context: Any) -> Engine:
        if not self._loader:
            with self._lock:
                self._loader = self._loader or self._make_loader(context)
        self._engine = self._loader.engine()
        return self._engine

    def start(self, context: Any) -> None:
        """Load the model, and keep running if that fails.

        Callers then get a 503. If the worker exited, TorchServe would leave them in its queue.
        """
        if not self._metrics:
            log_to_stderr()
            self._metrics = MetricsObserver(context)
            if self._is_replacement():
                self._metrics.measure(Metric.RESTARTS_TOTAL, 1, "unknown")
                # The audit may be what ended the last worker.
                self._audit_from = time.monotonic() + PAUSE_AFTER_DEATH_SECONDS
        started = time.monotonic()
        try:
            engine = self.load(context)
            if engine.observer is not self._metrics:
                engine.observer = self._metrics
                engine.call_model = HttpCalls(context.model_name, engine.settings)
                if engine.audit:
                    engine.audit.postpone(self._audit_from)
                self._metrics.measure(Metric.LOADS_TOTAL, 1, "ok")
                self._metrics.flush()
        except SetupError as error:
            self._metrics.measure(Metric.LOADS_TOTAL, 1, "failed")
            if str(error) != str(self._failure):
                log_load_failure(error)
                logger.error("%s cannot serve. %s", context.model_name, error)
            # Copy the error, because its traceback holds whatever the failed load had allocated.
            self._engine, self._failure = None, copy.copy(error)
            now = time.monotonic()
            self._retry_at = now + (now - started) * _PAUSE_PER_FAILED_SECOND

    def answer(self, batch: list[dict[str, Any]], context: Any) -> list[bytes]:
        arrival = time.monotonic()
        batches = self._batches = self._batches or self._choose_batches(context)
        replies = batches.replies(batch, context)
        if len(replies) == 1 and replies[0].request.asks_description:
            replies[0].describe(self._describe())
            return batches.respond(replies, context)
        with self._run_folder.batch() if self._run_folder else nullcontext(True) as is_open:
            if self._engine or arrival >= self._retry_at:
                self.start(context)
            if is_open and self._engine:
                with self._idle_timer.batch(self._engine):
                    self._run(self._engine, batches, replies, context, arrival)
            else:
                error = not_loaded(self._failure, self._error_details)
                for reply in replies:
                    reply.fail(error if is_open else NotReady(_STOPPING))
            bodies = batches.respond(replies, context)
        if self._metrics and any(reply.error for reply in replies):
            self._metrics.flush()
        return bodies

    def _choose_batches(self, context: Any) -> Batches:
        def on_end(reply: Reply) -> None:
            if self._metrics:
                reply.count(context.model_name, self._metrics.measure)

        config = getattr(context, "model_yaml_config", None)
        if not (isinstance(config, dict) and config.get("continuousBatching") is True):
            return WholeBatches(on_end)
        is_sole_worker = count_workers(Path(context.system_properties["model_dir"])) <= 1
        if not is_sole_worker:
            logger.warning(
                "TorchServe's continuousBatching stalls with several workers, so each stream is "
                "sent whole at its end. Run one worker, or remove that key."
            )
        return ContinuousBatches(on_end, is_sole_worker)

    def _run(
        self, engine: Engine, batches: Batches, replies: list[Reply], context: Any, arrival: float
    ) -> None:
        settings, allowed = engine.settings, self._response_timeout
        if self._owns_process(context):
            with suppress(ValueError):  # Only the main thread can own a signal.
                engine.watchdog.enable(settings.chunk_timeout)
        model = ModelMetadata(context.model_name, settings, engine.signature.interface)
        for reply in replies:
            if not (reply.job or reply.has_ended):
                reply.decode(engine, model, arrival + settings.timeout)
        may_be_killed = allowed <= settings.timeout + settings.chunk_timeout
        left = max(arrival + allowed * _SHARE_BEFORE_STACKS - time.monotonic(), 0.001)
        with engine.watchdog.dump_stacks_after(left) if may_be_killed else nullcontext():
            batches.run(engine, replies, context, cutoff=arrival + allowed * _SHARE_FOR_WORK)

    def _make_loader(self, context: Any) -> Loader:
        root = Path(context.system_properties["model_dir"])
        handler, model_dir = self._locate(root)
        config = self._configure(context, root)
        self._error_details = config.settings.error_details
        if self._metrics:
            log_to_stderr(config.settings.log_format, config.settings.log_level)
        # TorchServe does not tell a worker the timeout in effect, so use the one in the config.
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
        return dump_json({"loaded": False, "error": str(self._failure)})

    # `MmsWorker` overrides the methods below.

    def _read_config(self, context: Any, root: Path) -> ModelConfig:
        if self._run_folder:
            config = read_model_config(self._run_folder.config_file(context.model_name))
            url_file = self._run_folder.url_file
            if config.settings.call_url or not url_file.exists():
                return config
            return config.with_settings({"call_url": url_file.read_text()})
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


class MmsWorker(Worker):
    """A worker of Multi Model Server, from which TorchServe descends."""

    _response_timeout = 120 * 60

    def answer(self, batch: list[dict[str, Any]], context: Any) -> list[bytes]:
        bodies = super().answer(batch, context)
        lay_out(bodies, context)
        return bodies

    def _configure(self, context: Any, root: Path) -> ModelConfig:
        config = super()._configure(context, root)
        if _server_chose_one_thread():
            del os.environ["OMP_NUM_THREADS"]
            # torch has already read the variable, so its thread count must be set again.
            if "torch" in sys.modules and not config.settings.threads:
                share = max(1, usable_cores() // (config.settings.workers or 1))
                return config.with_settings({"threads": share})
        return config

    def _read_config(self, context: Any, root: Path) -> ModelConfig:
        name = (context.manifest or {}).get("model", {}).get("configFile")
        if not name:
            return ModelConfig()
        if not find_spec("yaml"):
            raise SetupError(f"Reading {name} needs PyYAML. Install it where the server runs.")
        return read_model_config(root / name)

    def _count_workers(self, root: Path) -> int:
        """Count until the number stops growing, since the server forks workers one by one."""
        before, now = 0, count_workers(root)
        while now > before:
            time.sleep(_BETWEEN_FORKS_SECONDS)
            before, now = now, count_workers(root)
        return now

    def _slot(self, context: Any) -> int | None:
        slot = preload_slot()
        return super()._slot(context) if slot is None else slot

    def _owns_process(self, context: Any) -> bool:
        return is_forked()

    def _is_replacement(self) -> bool:
        return False  # A model's workers share one socket, so a replacement cannot be recognised.


def _server_chose_one_thread() -> bool:
    """Tell whether the server, and not the user, set OMP_NUM_THREADS to 1.

    /proc shows the environment that the process started with, before the server changed it.
    """
    with suppress(OSError):
        given = b"\0" + Path("/proc/self/environ").read_bytes()
        return os.environ.get("OMP_NUM_THREADS") == "1" and b"\0OMP_NUM_THREADS=" not in given
    return False


def count_workers(model_dir: Path) -> int:
    """Count this model's workers in /proc, including this one. TorchServe does not tell them.

    The count is 0 without /proc or outside a worker. TorchServe starts a model's workers together,
    in the model's folder, and each first imports torch. So all of them exist before any loads the
    model.
    """
    folder, parent, count = model_dir.resolve(), str(os.getppid()).encode(), 0
    for process in Path("/proc").glob("[0-9]*"):
        with suppress(OSError, IndexError):  # The process has ended.
            count += (
                (process / "stat").read_bytes().rpartition(b")")[2].split()[1] == parent
                and b"model_service_worker" in (process / "cmdline").read_bytes()
                and (process / "cwd").readlink().is_relative_to(folder)
            )
    return count


def is_replacement() -> bool:
    """Tell whether this TorchServe has had a worker on this socket before.

    The call leaves a marker file for the next worker, so make it only once.
    """
    with suppress(ValueError, IndexError, OSError):
        note = sys.argv[sys.argv.index("--sock-name") + 1] + ".surehand"
        server = str(os.getppid()).encode().ljust(16)
        with os.fdopen(os.open(note, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600), "r+b") as file:
            earlier = file.read()
            file.seek(0)
            file.write(server)
        return earlier == server
    return False
