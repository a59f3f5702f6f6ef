"""`@guarded`, which protects an existing classic handler or `kserve.Model`."""

from __future__ import annotations

import asyncio
import functools
import inspect
import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, Callable, TypeVar

from surehand.adapters import mms
from surehand.core.devices.processes import make_forks_safe
from surehand.core.devices.selection import count_gpus
from surehand.core.engine.loading import Once

_Class = TypeVar("_Class", bound=type)
_Method = Callable[..., Any]
_LOCK_POLL_SECONDS = 0.001

# The guards that the running call holds, so that `super()` and calls on `self` do not block.
_held: ContextVar[frozenset[tuple[int, str]]] = ContextVar("held", default=frozenset())


class _Guard:
    """A model's locks. They are kept outside it, because KServe's library pickles models."""

    def __init__(self) -> None:
        self.once: Once[Any] = Once()
        self.pending_load: Callable[[], Any] | None = None
        """A failed load to retry before any call, since Multi Model Server keeps serving after one.
        """
        # The lock is reentrant, so that a plain method on an event loop does not wait for that
        # loop.
        self.lock = threading.RLock()
        self.queues: weakref.WeakKeyDictionary[Any, asyncio.Lock] = weakref.WeakKeyDictionary()


_guards: dict[object, _Guard] = {}


def guarded(cls: _Class) -> _Class:
    """Make a `BaseHandler` subclass or a `kserve.Model` load once, run one call at a time, and
    survive libraries that fork."""
    if getattr(cls, "_is_surehand_handler", False):
        return cls
    if isinstance(cls, type) and hasattr(cls, "initialize") and hasattr(cls, "handle"):
        _wrap(cls, "initialize", _initialize_once)
        _wrap(cls, "handle", functools.partial(_one_at_a_time, _handler_guard))
        for name in ("initialize", "handle"):
            _wrap(cls, name, _deferred_to_workers)
    elif isinstance(cls, type) and hasattr(cls, "load") and hasattr(cls, "predict"):
        _wrap(cls, "load", _load_once)
        for name in ("predict", "explain"):
            _wrap(cls, name, functools.partial(_one_at_a_time, _model_guard))
    else:
        raise TypeError(
            "@guarded goes on a class with initialize and handle (TorchServe), or with load and "
            "predict (KServe)."
        )
    return cls


def _wrap(cls: type, name: str, guard: Callable[[_Method], _Method]) -> None:
    method = getattr(cls, name, None)
    if method:
        setattr(cls, name, functools.wraps(method)(guard(method)))


def _handler_guard(handler: Any) -> _Guard:
    """A TorchServe worker has one model, so every instance of its handler shares a guard."""
    return _guards.get(type(handler)) or _guards.setdefault(type(handler), _Guard())


def _model_guard(model: Any) -> _Guard:
    if id(model) not in _guards:
        weakref.finalize(model, _guards.pop, id(model), None)
    return _guards.get(id(model)) or _guards.setdefault(id(model), _Guard())


@contextmanager
def _holding(guard: _Guard, what: str) -> Iterator[None]:
    make_forks_safe()
    token = _held.set(_held.get() | {(id(guard), what)})
    try:
        yield
    finally:
        _held.reset(token)


def _holds(guard: _Guard, what: str) -> bool:
    return (id(guard), what) in _held.get()


def _once(guard: _Guard, load: Callable[[], Any]) -> Any:
    if _holds(guard, "load"):
        return load()
    with _holding(guard, "load"):
        return guard.once.run(load)


def _initialize_once(initialize: _Method) -> _Method:
    def guarded_initialize(self: Any, *args: Any, **kwargs: Any) -> Any:
        guard = _handler_guard(self)
        is_outermost = not _holds(guard, "load")
        if is_outermost and _mms_context(args, kwargs):
            guard.pending_load = functools.partial(guarded_initialize, self, *args, **kwargs)
        loaded, result = _once(guard, lambda: (self, initialize(self, *args, **kwargs)))
        self.__dict__ = loaded.__dict__
        if is_outermost:
            guard.pending_load = None
        return result

    return guarded_initialize


def _mms_context(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return next(filter(mms.is_mms, (*args, *kwargs.values())), None)


def _deferred_to_workers(method: _Method) -> _Method:
    """Defer a call in Multi Model Server's parent process to each worker, which gets a GPU id."""
    if inspect.iscoroutinefunction(method):
        return method

    def call(self: Any, *args: Any, **kwargs: Any) -> Any:
        def in_worker() -> None:
            if gpus := count_gpus():
                context.system_properties["gpu_id"] = (mms.preload_slot() or 0) % gpus
            method(self, *args, **kwargs)

        context = _mms_context(args, kwargs)
        is_deferred = mms.defer_to_workers(context, in_worker)
        return None if is_deferred else method(self, *args, **kwargs)

    return call


class _NotLoaded(Exception):
    """Raised when a `kserve.Model`'s `load` returns False, so that the load can be retried."""


def _load_once(load: _Method) -> _Method:
    if inspect.iscoroutinefunction(load):
        raise TypeError("@guarded needs a plain load: KServe does not await it.")

    def guarded_load(self: Any, *args: Any, **kwargs: Any) -> Any:
        def attempt() -> Any:
            # The result is stored on the model, so that a pickled copy does not load again.
            if "_surehand_loaded" not in vars(self):
                result = load(self, *args, **kwargs)
                if result is False:
                    raise _NotLoaded
                if is_outermost:
                    self._surehand_loaded = result
                return result
            return self._surehand_loaded

        guard = _model_guard(self)
        is_outermost = not _holds(guard, "load")
        try:
            return _once(guard, attempt)
        except _NotLoaded:
            return False

    return guarded_load


def _one_at_a_time(guard_of: Callable[[Any], _Guard], method: _Method) -> _Method:
    def call(self: Any, *args: Any, **kwargs: Any) -> Any:
        guard = guard_of(self)
        if _holds(guard, "call"):
            return method(self, *args, **kwargs)
        guard.once.refuse_if_forked()
        if guard.pending_load and not _holds(guard, "load"):
            guard.pending_load()
        with guard.lock, _holding(guard, "call"):
            return method(self, *args, **kwargs)

    async def call_async(self: Any, *args: Any, **kwargs: Any) -> Any:
        guard = guard_of(self)
        if _holds(guard, "call"):
            return await method(self, *args, **kwargs)
        guard.once.refuse_if_forked()
        entered = False

        async def call_when_free() -> Any:
            nonlocal entered
            async with guard.queues.setdefault(asyncio.get_running_loop(), asyncio.Lock()):
                # Only another thread can hold the lock here.
                while not guard.lock.acquire(blocking=False):
                    await asyncio.sleep(_LOCK_POLL_SECONDS)
                entered = True
                try:
                    with _holding(guard, "call"):
                        return await method(self, *args, **kwargs)
                finally:
                    guard.lock.release()

        # Cancelling a call that has begun would free the lock while its thread is in the model.
        task = asyncio.ensure_future(call_when_free())
        try:
            return await asyncio.shield(task)
        finally:
            if not entered:
                task.cancel()

    return call_async if inspect.iscoroutinefunction(method) else call
