"""Calls a handler's hooks, and turns their failures into request errors."""

from __future__ import annotations

import inspect
import math
import os
import time
from collections.abc import Iterable, Mapping, Set, Sized
from itertools import islice
from typing import Any, Callable, TypeVar

from surehand.core.devices.cuda import synchronize
from surehand.core.devices.processes import exit_if_forked
from surehand.core.devices.resources import is_out_of_memory
from surehand.core.engine.copying import copy_arrays
from surehand.core.engine.scheduler import HookContext
from surehand.core.engine.spans import add_span
from surehand.core.engine.watchdog import Watchdog
from surehand.core.errors import (
    InvalidInput,
    ModelFailed,
    OutOfMemory,
    RequestError,
    counted,
    plain_error,
    summarize,
)
from surehand.core.schema.answers import UnsendableAnswer, to_jsonable
from surehand.core.schema.raw import SCALAR_TYPES
from surehand.core.schema.signature import Signature

# A cost of zero is raised to this, or halving the budget would never shrink a chunk.
_MIN_COST = 1e-9
_PUBLIC_ERRORS = RequestError, InvalidInput
_Result = TypeVar("_Result")


class Hooks:
    """Whatever a hook raises, except `KeyboardInterrupt`, comes out as a `RequestError`.

    A plain `preprocess` and `predict` end by waiting for the GPU. Otherwise a kernel's error would
    be raised in a later call, and blamed on another item.
    """

    def __init__(self, handler: Any, signature: Signature, watchdog: Watchdog) -> None:
        self._begin_call = watchdog.begin_call
        self._note_failure = watchdog.note_failure
        self._handler = handler
        self._name = type(handler).__name__
        self._validate_item = signature.validate_item
        self._defined = signature.hooks
        self._request_arguments = signature.request_arguments
        self._pid = os.getpid()

    def validate(self, item: Any) -> Any:
        self._begin_call()
        try:
            return self._validate_item(item)
        except BaseException as error:
            raise self._request_error("'s input type", error) from error

    def preprocess(self, value: Any, context: HookContext) -> Any:
        return self._call("preprocess", value, context) if "preprocess" in self._defined else value

    def cost(self, value: Any, context: HookContext) -> float:
        if "cost" not in self._defined:
            return 1.0
        cost = self._call("cost", value, context)
        try:
            if not isinstance(cost, (str, bytes)) and 0 <= float(cost) < math.inf:
                return float(cost) or _MIN_COST
        except Exception:
            pass
        raise ModelFailed(f"{self._name}.cost must return a number of 0 or more")

    def predict(self, values: list[Any], contexts: list[HookContext]) -> list[Any]:
        """There is a context for each value, and they all have equal arguments."""
        count, keywords = len(values), contexts[0].arguments.for_hook("predict")
        for name in self._request_arguments.get("predict", ()):
            keywords = {**keywords, name: [context.request for context in contexts]}
        self._begin_call()
        try:
            returned = self._handler.predict(values, **keywords)
            answers = as_list(returned, count)
            exit_if_forked(self._pid)
            synchronize()
        except BaseException as error:
            raise self._request_error(".predict", error) from error
        if answers is None or len(answers) != count:
            raise ModelFailed(
                f"{self._name}.predict got {counted(count, 'item')} and returned "
                f"{_describe(returned, answers, count)}. "
                "Return a list with one answer for each item."
            )
        return answers

    def guard(self, hook: str, function: Callable[..., _Result], *arguments: Any) -> _Result:
        """Call other code of the handler's. An error blames `hook`."""
        self._begin_call()
        try:
            returned = function(*arguments)
            exit_if_forked(self._pid)
            synchronize()
        except BaseException as error:
            raise self._request_error("." + hook, error) from error
        return returned

    def failure(self, hook: str, error: BaseException) -> RequestError:
        """Treat an exception that a hook returned as if it had been raised."""
        failure = self._request_error("." + hook, error)
        failure.__cause__ = error
        return failure

    def postprocess(self, answer: Any, context: HookContext) -> Any:
        if "postprocess" in self._defined:
            answer = self._call("postprocess", answer, context)
        return answer if type(answer) in SCALAR_TYPES else self._sendable(answer)

    def postprocess_piece(self, piece: Any, context: HookContext) -> tuple[Any, bool]:
        """Return the piece to send, and whether the handler gave it as text.

        A date is sent as text too, but dates must be listed and not joined.
        """
        if "postprocess" in self._defined:
            piece = self._call("postprocess", piece, context)
        return self._sendable(piece), isinstance(piece, str)

    def copy(self, answer: Any) -> Any:
        """An async `postprocess` gets a copy, because it may run during a later `predict`."""
        try:
            return copy_arrays(answer)
        except BaseException as error:
            raise self._request_error("'s answer", error) from error

    async def call_async(self, hook: str, value: Any, context: HookContext) -> Any:
        started = time.monotonic()
        context.stats.started = context.stats.started or started
        try:
            returned = await getattr(self._handler, hook)(value, **self.keywords(hook, context))
        except GeneratorExit:
            raise
        except BaseException as error:  # The hook's own code may raise a CancelledError.
            failure = self._request_error("." + hook, error)
            add_span(context.stats, hook, started, 1, failure)
            raise failure from error
        add_span(context.stats, hook, started, 1)
        return self._sendable(returned) if hook == "postprocess" else returned

    def _sendable(self, answer: Any) -> Any:
        try:
            return to_jsonable(answer)
        except UnsendableAnswer as error:
            if inspect.iscoroutine(answer):
                answer.close()
                cure = "Await it, in an async preprocess or postprocess."
                raise ModelFailed(f"{self._name} answered with a coroutine. {cure}") from None
            raise ModelFailed(
                f"{self._name} answered with {error}, which JSON cannot carry. "
                "Convert it in postprocess."
            ) from None
        except BaseException as error:
            raise self._request_error("'s answer", error) from error

    def _call(self, hook: str, value: Any, context: HookContext) -> Any:
        self._begin_call()
        is_traced = context.stats.spans is not None and hook != "cost"
        started = time.monotonic() if is_traced else 0
        try:
            returned = getattr(self._handler, hook)(value, **self.keywords(hook, context))
            exit_if_forked(self._pid)
            if hook == "preprocess":
                synchronize()
        except BaseException as error:  # sys.exit() in a library must not end the worker.
            failure = self._request_error("." + hook, error)
            if is_traced:
                add_span(context.stats, hook, started, 1, failure)
            raise failure from error
        if is_traced:
            add_span(context.stats, hook, started, 1)
        return returned

    def keywords(self, hook: str, context: HookContext) -> Mapping[str, Any]:
        keywords = context.arguments.for_hook(hook)
        if hook in self._request_arguments:
            return {**keywords, **dict.fromkeys(self._request_arguments[hook], context.request)}
        return keywords

    def _request_error(self, part: str, error: BaseException) -> RequestError:
        exit_if_forked(self._pid, error)
        if isinstance(error, KeyboardInterrupt):
            raise error
        self._note_failure(error)
        if isinstance(error, RequestError) and not error.public_text:
            # These keep their class, from which a host may choose its own response.
            is_ours = type(error).__module__ == RequestError.__module__
            if is_ours and type(error) not in _PUBLIC_ERRORS:
                return error.with_text(str(error))
            try:
                return plain_error(error)
            except ValueError as problem:
                return ModelFailed(f"{self._name}{part} raised a RequestError with {problem}")
        if is_out_of_memory(error):
            return OutOfMemory(f"{self._name}{part} ran out of memory. Send a smaller item")
        failure = ModelFailed(f"{self._name}{part} raised {summarize(error)}")
        failure.public_text = f"{self._name}{part} raised {type(error).__name__}"
        return failure


def as_list(returned: Any, count: int) -> list[Any] | None:
    """Return a hook's results for `count` items, or None if they are not one for each."""
    if isinstance(returned, tuple) and any(_is_column(each, count) for each in returned):
        # Refuse (labels, scores): with two items, the first would get both labels as its answer.
        return None
    if hasattr(returned, "iloc") and hasattr(returned, "columns"):
        return list(returned.to_dict("records"))  # Iterating a DataFrame gives its column names.
    if isinstance(returned, (str, bytes, Mapping, Set)) or getattr(returned, "ndim", 1) == 0:
        return None
    # An iterator may never end, and one answer too many is enough to refuse it.
    return list(islice(returned, count + 1)) if isinstance(returned, Iterable) else None


def _describe(returned: Any, answers: list[Any] | None, count: int) -> str:
    if answers is None:
        return "None" if returned is None else f"a {type(returned).__name__}"
    if isinstance(returned, Sized):
        return counted(len(returned), "answer")
    return counted(len(answers), "answer") + (" or more" if len(answers) > count else "")


def _is_column(value: Any, count: int) -> bool:
    is_rows = isinstance(value, (list, tuple)) or getattr(value, "ndim", 0) > 0
    return is_rows and len(value) == count
