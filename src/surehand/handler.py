"""The base classes of every surehand handler."""

from __future__ import annotations

import sys
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Callable

from surehand.adapters import torchserve
from surehand.core.pieces import Done
from surehand.core.schema.signature import placeholder
from surehand.core.settings import Settings


class Handler:
    """A model, ready for any server. Define `predict`, and usually `load`.

    Keyword arguments of `preprocess`, `cost`, `predict` and `postprocess` are the request's
    parameters. The annotation of the incoming item says what is accepted. An argument that is
    annotated `Request` gets the request's id and headers. `load`, `preprocess` and `postprocess`
    may be async.
    """

    max_batch_size: int = Settings.max_batch_size
    """The largest number of items in one call of `predict`."""
    max_batch_cost: float | None = None
    """The limit on one call of `predict`: its number of items times their largest `cost`."""
    examples: Sequence[Any] = ()
    """Items as a request would send them, for warm-up and for the trial run in `pack`."""

    model: Any
    """What `load` returned."""
    device: str
    """The device that this worker uses, such as "cpu", "cuda:1" or "mps"."""
    options: dict[str, Any]
    """The `handler:` section of `model-config.yaml`."""

    _is_surehand_handler = True

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        for name in ("initialize", "handle"):
            if getattr(cls, name) is not getattr(Handler, name):
                raise TypeError(
                    f"{cls.__name__} overrides {name}, which surehand provides. Move that code to "
                    "load or predict. To keep a TorchServe handler as it is, put "
                    "@surehand.guarded on it instead of subclassing Handler."
                )
        torchserve.add_handle_to_module(sys.modules.get(cls.__module__))

    def load(self, model_dir: Path, device: str) -> Any:
        """Load the model, once in each worker. The result is moved to `device` as `self.model`."""

    if TYPE_CHECKING:
        # Each handler chooses its own types and parameters, so no one signature fits.
        preprocess: Callable[..., Any]
        cost: Callable[..., float]
        predict: Callable[..., Iterable[Any]]
        postprocess: Callable[..., Any]
    else:

        @placeholder
        def preprocess(self, item):
            """Turn one incoming item into what `predict` takes."""
            return item

        @placeholder
        def cost(self, item):
            """Return the size of one preprocessed item, in any unit, such as tokens or pixels."""
            return 1

        @placeholder
        def predict(self, items):
            """Return one answer for each item, in order."""
            raise NotImplementedError

        @placeholder
        def postprocess(self, answer):
            """Turn one of `predict`'s answers into what the caller gets."""
            return answer

    def initialize(self, context: Any) -> None:
        """TorchServe calls this to load the model. Each process loads it only once."""
        torchserve.initialize(self, context)

    def handle(self, data: list[dict[str, Any]], context: Any) -> list[bytes]:
        """TorchServe calls this to answer a batch of requests."""
        return torchserve.worker_for(self, context).answer(data, context)


class StreamHandler(Handler):
    """A model that answers in pieces. Define `stream` instead of `predict`.

    To batch the steps of all running items, define `start_stream`, `step_streams` and
    `release_stream` instead of `stream`. `postprocess` is called for each piece. `max_batch_size`
    limits how many items run at once, and `max_batch_cost` the sum of their costs.
    """

    _is_surehand_stream_handler = True

    if TYPE_CHECKING:
        stream: Callable[..., Iterable[Any]]
        start_stream: Callable[..., Any]
        step_streams: Callable[..., Iterable[Any]]
        release_stream: Callable[..., None]
    else:

        @placeholder
        def stream(self, item):
            """Yield one item's pieces."""
            raise NotImplementedError

        @placeholder
        def start_stream(self, item, /, **parameters):
            """Return the state of one item, which may be any object."""
            pieces = self.stream(item, **parameters)
            if isinstance(pieces, (str, bytes, Mapping)) or not isinstance(pieces, Iterable):
                raise TypeError(f"it returned a {type(pieces).__name__}. Yield the pieces instead")
            return iter(pieces)

        @placeholder
        def step_streams(self, states):
            """Advance each state, and return for each a piece, None, `Done` or an exception."""
            return [_next_result(state) for state in states]

        @placeholder
        def release_stream(self, state):
            """Free a state. This is called once for each, however its stream has ended."""
            if isinstance(state, Generator):
                state.close()


def _next_result(pieces: Iterator[Any]) -> Any:
    try:
        return next(pieces)
    except StopIteration as stop:
        return stop.value if isinstance(stop.value, Done) else Done(stop.value)
