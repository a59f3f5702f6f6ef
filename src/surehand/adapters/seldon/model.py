"""The object that Seldon Core's Python wrapper serves, and the numbering of its workers."""

from __future__ import annotations

import fcntl
import itertools
import multiprocessing
import os
import tempfile
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from surehand.adapters.record import METADATA_FILE, parse_metadata
from surehand.adapters.seldon import wire
from surehand.adapters.seldon.metrics import MetricsPublisher
from surehand.adapters.seldon.model_thread import ModelThread
from surehand.core.devices.processes import try_lock_byte
from surehand.core.engine.discovery import HandlerFile
from surehand.core.engine.loading import Loader, ModelSpec, Once, log_load_failure
from surehand.core.engine.observer import Observer
from surehand.core.engine.scheduler import Job
from surehand.core.errors import NotReady, RequestError, SetupError
from surehand.core.logs import log_to_stderr, logger
from surehand.core.metrics.flush_timer import FlushTimer
from surehand.core.metrics.recording import flush_with
from surehand.core.model_config import config_file_in, config_from_arguments
from surehand.core.paths import real_path
from surehand.core.protocol.messages import as_request_error
from surehand.core.protocol.v2 import ModelMetadata

_LOADING, _SERVING = b"l", b"s"


class SeldonModel:
    """Loads a handler once in each of Seldon's workers, and runs it on one thread there.

    `source` is a handler's file (`FILE.py` or `FILE.py:CLASS`) or an unpacked archive. `config` is
    a `model-config.yaml`. `options` and `settings` override its two sections.
    """

    def __init__(
        self,
        source: str | os.PathLike[str] = ".",
        model_dir: str | os.PathLike[str] | None = None,
        *,
        config: str | os.PathLike[str] | None = None,
        options: Mapping[str, Any] | None = None,
        **settings: Any,
    ) -> None:
        self._given = dict(
            settings, source=source, model_dir=model_dir, config=config, options=options
        )
        self._handler, folder, home = _locate(source, model_dir)
        chosen = config_from_arguments(
            config or config_file_in(home), options, settings, "SeldonModel"
        )
        self._spec = ModelSpec(self._handler, folder, chosen)
        self._slots = WorkerSlots()
        self._once: Once[ModelThread] = Once()
        self._thread: ModelThread | None = None

    def __call__(self, **parameters: Any) -> SeldonModel:
        """Return a model with the deployment's parameters. Seldon calls this object as a class."""
        return SeldonModel(**{**self._given, **parameters}) if parameters else self

    def load(self) -> None:
        """Seldon calls this in each worker, after the fork."""
        settings = self._spec.config.settings
        log_to_stderr(settings.log_format, settings.log_level)
        try:
            self._thread = self._once.run(self._start)
        except SetupError as error:  # Seldon swallows some types of error, but not this one.
            log_load_failure(error)
            logger.error("%s cannot serve. %s", self._handler, error)
            raise SetupError(str(error)) from None

    def _start(self) -> ModelThread:
        # The other servers also run a handler in its own folder.
        os.chdir(self._handler.path.parent)
        with self._slots.claim() as slot:
            thread = ModelThread(Loader(self._spec, slot))
        if store := wire.seldons_variable("seldon_metrics"):
            worker = f"{'rest' if _is_rest_worker() else 'grpc'}-{slot}"
            flush_with(FlushTimer(MetricsPublisher(store, self._handler.path.stem, worker).flush))
        return thread

    def predict_raw(self, request: Any) -> Any:
        wrapped = wire.wrap_request(request)
        error: RequestError | None = None
        try:
            return self._answer(wrapped)
        except Exception as raised:
            error = as_request_error(raised)
            return wrapped.fail(error)
        finally:
            wrapped.stats.end(self._handler.path.stem, error, Observer().measure)

    def _answer(self, request: wire.SeldonRequest) -> Any:
        thread, stats = self._loaded(), request.stats
        settings = thread.engine.settings
        deadline = time.monotonic() + min(settings.timeout, request.seconds_left())
        decoded = request.decode(ModelMetadata("", settings, thread.engine.signature.interface))
        stats.items = len(decoded.items)
        job = Job(
            decoded.items,
            decoded.parameters,
            deadline,
            decoded.item_label,
            stats,
            fails_items=decoded.fails_items,
        )
        ended = thread.submit(job)
        request.on_disconnect(lambda: thread.cancel(job))
        ended.wait()
        return request.send(decoded.reply(job.result()))

    def health_status_raw(self) -> dict[str, Any]:
        """Report health. A failure is raised, because Seldon answers 200 to any returned value."""
        try:
            handler = self._loaded().engine.handler
            self._slots.check_grpc_workers()
        except NotReady as error:
            raise wire.as_seldon_exception(error) from None
        status = {"loaded": True, "handler": type(handler).__name__, "device": handler.device}
        return {"jsonData": status}

    def _loaded(self) -> ModelThread:
        if not self._thread:
            raise NotReady("the model has not loaded. Seldon must call load in this process")
        return self._thread


def _locate(source: object, model_dir: Any) -> tuple[HandlerFile, Path, Path]:
    """Return the handler's file, the model's folder, and the folder to search for the config."""
    if not isinstance(source, (str, os.PathLike)):
        raise TypeError(
            'SeldonModel takes the path of the handler\'s file, such as "handler.py", '
            "so that its libraries are imported only after Seldon has forked."
        )
    file, colon, class_name = os.fspath(source).rpartition(".py:")
    path = Path(f"{file}.py" if colon else source).expanduser().absolute()
    if (path / METADATA_FILE).is_file():
        if model_dir:
            raise SetupError(f"model_dir goes with a handler file, and {path} is an archive.")
        metadata = parse_metadata((path / METADATA_FILE).read_bytes(), str(path))
        return metadata.handler(path), path / metadata.model_dir, path
    if path.suffix != ".py" or not path.is_file():
        advice = "Unzip it, and give the folder" if path.suffix == ".mar" else "Check the path"
        raise SetupError(f"{path} is not a handler file or an unpacked archive. {advice}.")
    folder = real_path(Path(model_dir or path.parent).expanduser())
    if not folder.is_dir():
        raise SetupError(f"There is no folder at {model_dir}. Check model_dir.")
    return HandlerFile(path, class_name if colon else None), folder, path.parent


def _is_rest_worker() -> bool:
    return multiprocessing.parent_process() is None  # gunicorn forks without multiprocessing.


class WorkerSlots:
    """Numbers Seldon's workers and tracks which are alive. Create it before the fork.

    Each worker locks one byte of a shared file, and the kernel frees the lock when the worker ends.
    """

    def __init__(self) -> None:
        self._rest = tempfile.TemporaryFile()  # noqa: SIM115
        self._grpc = tempfile.TemporaryFile()  # noqa: SIM115

    @contextmanager
    def claim(self) -> Iterator[int]:
        """Enclose the load, and yield the worker's number, which chooses its GPU.

        REST workers and gRPC workers are numbered separately.
        """
        if _is_rest_worker():
            yield next(slot for slot in itertools.count() if try_lock_byte(self._rest, slot))
            return
        slot = next(
            slot
            for slot in itertools.count()
            if not self._state(slot).strip(b"\0") and try_lock_byte(self._grpc, slot)
        )
        os.pwrite(self._grpc.fileno(), _LOADING, slot)
        yield slot
        os.pwrite(self._grpc.fileno(), _SERVING, slot)

    def check_grpc_workers(self) -> None:
        """Raise `NotReady` if a gRPC worker is loading or has ended.

        Only REST workers answer probes, so they must report on the gRPC workers too.
        """
        for slot in range(os.fstat(self._grpc.fileno()).st_size):
            if try_lock_byte(self._grpc, slot, fcntl.LOCK_SH):
                raise NotReady(
                    "a gRPC worker has ended, and Seldon does not replace it. "
                    "The log has the cause. Restart the server"
                )
            if self._state(slot) != _SERVING:
                raise NotReady("a gRPC worker is still loading the model")

    def _state(self, slot: int) -> bytes:
        return os.pread(self._grpc.fileno(), 1, slot)
