"""Loading a handler, once in each process."""

from __future__ import annotations

import copy
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Callable

from surehand.core.acceleration.plan import PREPARED, AccelerationPlan, following
from surehand.core.devices.placement import place
from surehand.core.devices.processes import make_forks_safe
from surehand.core.devices.selection import choose_device, default_workers
from surehand.core.devices.threads import limit_threads
from surehand.core.engine.engine import Engine
from surehand.core.engine.job import Job
from surehand.core.engine.once import FORKED_CUDA, FORKED_CUDA_CURE, Once
from surehand.core.engine.watchdog import telling_of_delay
from surehand.core.errors import SetupError, summarize
from surehand.core.logs import logger
from surehand.core.model_config import ModelConfig
from surehand.core.schema.signature import Signature
from surehand.core.settings import Settings, check_settings

_NEAR_MISSES = {
    "preprocess": "preprocess",
    "postprocess": "postprocess",
    "maxbatchsize": "max_batch_size",
    "maxbatchcost": "max_batch_cost",
    "example": "examples",
}
_PLUMBING = ("surehand.core.engine.", "contextlib", "importlib", "_frozen_importlib")


@dataclass(frozen=True)
class ModelSpec:
    """All that a process needs to load a model. It holds nothing loaded, so it pickles."""

    handler: Callable[[], Any]
    """Gives the handler: its class, or an instance that has not loaded."""
    model_dir: Path
    config: ModelConfig
    prepare_in: Path | None = None
    """Where to keep what is exported and quantised, if not just for this start."""


class Loader:
    def __init__(self, spec: ModelSpec, slot: int | None = 0) -> None:
        self._spec = spec
        self._slot = slot
        self.plan = AccelerationPlan()
        """What became of the settings for speed, once the handler has loaded."""
        # Two guards, so that trying a failed warm-up again does not load again.
        self._handler: Once[tuple[Any, Signature]] = Once()
        self._engine: Once[Engine] = Once()

    def engine(self) -> Engine:
        """The loaded and warmed-up engine. Every failure is a `SetupError`."""
        return self._engine.run(self._start)

    def _start(self) -> Engine:
        started = time.monotonic()
        with telling_of_delay(self._spec.config.settings.chunk_timeout):
            engine = self._warm_up(*self._handler.run(self._load))
        handler, seconds = engine.handler, time.monotonic() - started
        logger.info("Loaded %s on %s in %.1f s.", type(handler).__name__, handler.device, seconds)
        return engine

    def _load(self) -> tuple[Any, Signature]:
        settings = self._spec.config.settings
        AccelerationPlan(settings).check_possible()
        make_forks_safe()
        with _explained("Choosing a device"):
            # Before the import, which may start a math library or call `.cuda()`.
            limit_threads(settings.threads, settings.workers or default_workers(settings.device))
            device = choose_device(settings.device, self._slot)
        with _explained(f"Importing {self._spec.handler}"):
            found = self._spec.handler()
        cls = found if isinstance(found, type) else type(found)
        signature = Signature(cls)
        _warn_of_near_misses(cls)
        with _explained(f"{cls.__name__}()"):
            handler = cls() if found is cls else found
            handler.device = device
            handler.options = copy.deepcopy(self._spec.config.options)
        folder = self._spec.prepare_in or self._spec.model_dir / PREPARED
        self.plan = AccelerationPlan(settings, device, folder, keeps=bool(self._spec.prepare_in))
        with _explained(f"{cls.__name__}.load"), following(self.plan):
            model = handler.load(self._spec.model_dir, device)
        self.plan.check_honoured(cls.__name__)
        if model is not None:
            with _explained(f"Placing the model on {device}"):
                handler.model = place(model, device)
        return handler, signature

    def _warm_up(self, handler: Any, signature: Signature) -> Engine:
        name = type(handler).__name__
        own = {key: getattr(handler, key) for key in ("max_batch_size", "max_batch_cost")}
        settings = Settings(**{**check_settings(own, name), **self._spec.config.chosen})
        engine = Engine(handler, signature, settings)
        engine.fallbacks = self.plan.fallbacks
        examples = examples_of(handler)
        if examples and signature.required:
            logger.warning("No warm-up: the parameter %s has no default.", signature.required[0])
        elif examples:
            job = Job(examples, item_label="examples[{}]")
            engine.run([job])
            if job.error:
                raise SetupError(f"{name} failed on its own examples: {job.error}")
        return engine


def _warn_of_near_misses(cls: type) -> None:
    """Only a warning, since every other name is the person's own."""
    own = {
        name
        for base in cls.__mro__
        if not base.__module__.startswith("surehand.")
        for name in vars(base)
    }
    for name in sorted(own):
        meant = _NEAR_MISSES.get(name.lower().replace("_", ""))
        if meant and meant not in own and not name.startswith("_"):
            logger.warning("%s.%s is not used. Did you mean %s?", cls.__name__, name, meant)


def log_load_failure(error: SetupError) -> None:
    """Log the traceback from the first frame that is not surehand's. The host adds the verdict."""
    cause = error.__cause__
    if not cause:
        return
    frames = cause.__traceback__
    while frames and frames.tb_frame.f_globals.get("__name__", "").startswith(_PLUMBING):
        frames = frames.tb_next
    logger.error("The load failed:", exc_info=(type(cause), cause, frames))


def examples_of(handler: Any) -> list[Any]:
    examples = handler.examples
    is_list = isinstance(examples, Sequence) and not isinstance(examples, (str, bytes))
    if not is_list and not getattr(examples, "ndim", 0):
        raise SetupError(f"{type(handler).__name__}.examples must be a list of items.")
    return list(examples)


@contextmanager
def _explained(doing: str) -> Iterator[None]:
    try:
        yield
    except SetupError:
        raise
    except (Exception, SystemExit) as error:
        cure = ""
        if isinstance(error, ModuleNotFoundError):
            cure = (
                ". Install it where the server runs or, if it is yours, put it beside the handler."
            )
        elif isinstance(error, ImportError) and "relative import" in str(error):
            cure = ". Import the modules beside the handler without the dot."
        elif FORKED_CUDA in summarize(error):
            cure = f". {FORKED_CUDA_CURE}"
        raise SetupError(f"{doing} failed: {summarize(error)}{cure}") from error
