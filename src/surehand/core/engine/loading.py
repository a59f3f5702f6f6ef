"""Loads and warms up a handler once in each process, and describes the loaded model."""

from __future__ import annotations

import copy
import inspect
import os
import threading
import time
from collections.abc import Awaitable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Callable, Generic, TypeVar

from surehand.core.acceleration.plan import PREPARED, AccelerationPlan, use_plan
from surehand.core.devices.garbage import collecting_seldom
from surehand.core.devices.placement import place
from surehand.core.devices.processes import exit_if_forked, make_forks_safe
from surehand.core.devices.resources import limit_threads
from surehand.core.devices.selection import (
    choose_device,
    default_workers,
    make_current,
    usable_device_ids,
)
from surehand.core.engine.async_engine import AsyncEngine
from surehand.core.engine.audit import audit_for
from surehand.core.engine.engine import Engine
from surehand.core.engine.event_loop import EventLoop
from surehand.core.engine.warm_up import run_examples
from surehand.core.engine.watchdog import warn_while_slow
from surehand.core.errors import (
    FORKED,
    SetupError,
    summarize,
)
from surehand.core.logs import logger
from surehand.core.model_config import ModelConfig
from surehand.core.schema.signature import Signature, withheld_parameters
from surehand.core.schema.task_items import check_task_items
from surehand.core.settings import Settings, check_settings

_LIKELY_TYPOS = {
    "preprocess": "preprocess",
    "postprocess": "postprocess",
    "maxbatchsize": "max_batch_size",
    "maxbatchcost": "max_batch_cost",
    "example": "examples",
}
_INTERNAL_MODULES = ("surehand.core.engine.", "contextlib", "importlib", "_frozen_importlib")

_Result = TypeVar("_Result")


@dataclass(frozen=True)
class ModelSpec:
    """Everything that a process needs to load a model. It can be pickled."""

    handler: Callable[[], Any]
    """Returns the handler's class, or an instance that has not been loaded."""
    model_dir: Path
    config: ModelConfig
    prepare_in: Path | None = None
    """The folder that keeps the exported or quantised model. None keeps it for this run only."""
    first_gpu: int = 0
    """The GPU of the worker in slot 0. Later slots take the following GPUs, and wrap around."""
    device_ids: tuple[int, ...] = ()
    """If given, the workers take only these GPUs in turn, and `first_gpu` does not apply."""
    may_repeat_items: bool = True
    """Whether the health check may run a caller's item again, if the handler has no examples."""


class Loader:
    """Turns a `ModelSpec` into an `Engine`. `slot` is the worker's number, which picks its GPU."""

    def __init__(self, spec: ModelSpec, slot: int | None = 0) -> None:
        self._spec = spec
        self._slot = slot
        self._loop = EventLoop(spec.config.settings.max_concurrency)
        self.plan = AccelerationPlan()
        """The runtime and precision that were asked for, and how the load applied them."""
        # These are separate, so that retrying a failed warm-up does not load the model again.
        self._handler: Once[tuple[Any, Signature]] = Once()
        self._engine: Once[Engine] = Once()

    def engine(self) -> Engine:
        """Return the engine, loading and warming it up first. Every failure is a `SetupError`."""
        return self._engine.run(self._start)

    def _start(self) -> Engine:
        started = time.monotonic()
        with warn_while_slow(self._spec.config.settings.chunk_timeout, self._loop.stack_of_run):
            engine = self._warm_up(*self._handler.run(self._load))
        handler, seconds = engine.handler, time.monotonic() - started
        logger.info("Loaded %s on %s in %.1f s.", type(handler).__name__, handler.device, seconds)
        return engine

    @collecting_seldom()
    def _load(self) -> tuple[Any, Signature]:
        settings = self._spec.config.settings
        AccelerationPlan(settings).check_possible()
        make_forks_safe()
        # ONNX Runtime would report to its maker, from a thread that hangs a forked child's exit.
        os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
        with _setup_step("Choosing a device"):
            # This precedes the handler's import, which may start a math library or call `.cuda()`.
            device = self._set_up_device()
        with _setup_step(f"Importing {self._spec.handler}"):
            found = self._spec.handler()
        cls = found if isinstance(found, type) else type(found)
        signature = Signature(cls)
        check_task_items(cls, signature)
        _warn_of_typos(cls)
        with _setup_step(f"{cls.__name__}()"):
            handler = cls() if found is cls else found
            handler.device = device
            handler.options = copy.deepcopy(self._spec.config.options)
        folder = self._spec.prepare_in or self._spec.model_dir / PREPARED
        keeps, is_runtime_set = bool(self._spec.prepare_in), "runtime" in self._spec.config.chosen
        self.plan = AccelerationPlan(settings, device, folder, keeps, is_runtime_set)
        with _setup_step(f"{cls.__name__}.load"), use_plan(self.plan):
            model = handler.load(self._spec.model_dir, device)
            if inspect.iscoroutine(model):
                model = self._loop.run(_on_device(model, device))
        self.plan.check_honoured(cls.__name__)
        if model is not None:
            with _setup_step(f"Placing the model on {device}"):
                handler.model = place(model, device)
        withheld = withheld_parameters(handler)
        return handler, Signature(cls, withheld) if withheld else signature

    def _set_up_device(self) -> str:
        spec, slot, settings = self._spec, self._slot, self._spec.config.settings
        ids = usable_device_ids(settings.device, spec.device_ids)
        workers = settings.workers or len(ids) or default_workers(settings.device)
        if ids:  # The pool learns from the settings how many workers to start.
            self._spec = replace(spec, config=spec.config.with_settings({"workers": workers}))
        if slot is not None:
            slot = ids[slot % len(ids)] if ids else spec.first_gpu + slot
        limit_threads(settings.threads, workers)
        return choose_device(settings.device, slot)

    def _warm_up(self, handler: Any, signature: Signature) -> Engine:
        name = type(handler).__name__
        own = {key: getattr(handler, key) for key in ("max_batch_size", "max_batch_cost")}
        settings = Settings(**{**check_settings(own, name), **self._spec.config.chosen})
        kind = AsyncEngine if signature.async_hooks else Engine
        with _setup_step(f"Setting up {name}"):
            engine = kind(handler, signature, settings, self._loop)
        signature.interface = replace(signature.interface, streams=bool(engine.stream_runner))
        engine.runtime = self.plan.chosen_runtime or self.plan.settings.runtime
        engine.fallbacks = self.plan.fallbacks
        examples = examples_of(handler)
        if examples and signature.required:
            logger.warning("No warm-up: the parameter %s has no default.", signature.required[0])
        elif examples:
            run_examples(engine, examples)
        if (examples and not signature.required) or not self._spec.may_repeat_items:
            engine.health.ignore_callers_items()
        may_repeat = self._spec.may_repeat_items
        engine.audit = audit_for(handler, signature, engine.watchdog, self.plan, may_repeat)
        if engine.audit:
            engine.audit.warm_up(examples)
        return engine


async def _on_device(load: Awaitable[Any], device: str) -> Any:
    make_current(device)
    return await load


def _warn_of_typos(cls: type) -> None:
    """Warn of names like `pre_process`. They are not errors, as other names are the user's."""
    own = {
        name
        for base in cls.__mro__
        if not base.__module__.startswith("surehand.")
        for name in vars(base)
    }
    for name in sorted(own):
        meant = _LIKELY_TYPOS.get(name.lower().replace("_", ""))
        if meant and meant not in own and not name.startswith("_"):
            logger.warning("%s.%s is not used. Did you mean %s?", cls.__name__, name, meant)


def log_load_failure(error: SetupError) -> None:
    """Log a failed load's traceback, from the first frame that is not surehand's."""
    cause = error.__cause__
    if not cause:
        return
    frames = cause.__traceback__
    while frames and frames.tb_frame.f_globals.get("__name__", "").startswith(_INTERNAL_MODULES):
        frames = frames.tb_next
    logger.error("The load failed:", exc_info=(type(cause), cause, frames))


def examples_of(handler: Any) -> list[Any]:
    examples = handler.examples
    is_list = isinstance(examples, Sequence) and not isinstance(examples, (str, bytes))
    if not is_list and not getattr(examples, "ndim", 0):
        raise SetupError(f"{type(handler).__name__}.examples must be a list of items.")
    return list(examples)


@contextmanager
def _setup_step(doing: str) -> Iterator[None]:
    pid = os.getpid()
    try:
        yield
    except (Exception, SystemExit) as error:
        exit_if_forked(pid, error)
        if isinstance(error, SetupError):
            raise
        advice = _advice(error)
        failure = SetupError(f"{doing} failed: {summarize(error)}{advice}")
        if not isinstance(error, ModuleNotFoundError):
            failure.public_text = f"{doing} failed: {type(error).__name__}{advice.rstrip('.')}"
        raise failure from error
    exit_if_forked(pid)


def _advice(error: BaseException) -> str:
    if isinstance(error, ModuleNotFoundError):
        return ". Install it where the server runs or, if it is yours, put it beside the handler."
    # Neither of these has a type or a code, so only its text can select the advice.
    if isinstance(error, ImportError) and "relative import" in str(error):
        return ". Import the modules beside the handler without the dot."
    if "Cannot re-initialize CUDA in forked subprocess" in summarize(error):
        return (
            ". CUDA was used before this process was forked, perhaps as the handler's file was "
            "imported. Move that into load or, on Multi Model Server, set preload_model=false."
        )
    return ""


class Once(Generic[_Result]):
    """Runs a load once in a process, however many threads ask. A failed load can be retried."""

    def __init__(self) -> None:
        self._pid = os.getpid()
        self._lock = threading.RLock()
        self._running = False
        self._results: list[_Result] = []

    def refuse_if_forked(self) -> None:
        """Raise if the load began in a parent process.

        This takes no lock, because one of the parent's threads may have held it during the fork.
        """
        if os.getpid() == self._pid:
            return
        # Loading again would not help, because a runtime's thread pools stay broken in the child.
        if self._results or self._running:
            raise SetupError(FORKED)
        self._pid, self._lock = os.getpid(), threading.RLock()

    def run(self, load: Callable[[], _Result]) -> _Result:
        self.refuse_if_forked()
        with self._lock:
            if self._running:
                raise SetupError("load calls initialize, which calls load. Remove that call.")
            if not self._results:
                self._running = True
                try:
                    self._results.append(load())
                finally:
                    self._running = False
            return self._results[0]
