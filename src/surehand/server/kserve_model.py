"""A handler as a `kserve.Model`, for people who start `kserve.ModelServer` themselves."""

from __future__ import annotations

import asyncio
import os
import threading
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.context import get_spawning_popen
from pathlib import Path
from typing import Any

from kserve.model_server import app

from surehand.core.engine.loading import Loader, ModelSpec
from surehand.core.errors import SetupError
from surehand.core.logs import log_to_stderr
from surehand.core.model_config import config_from_arguments
from surehand.core.protocol.messages import error_response
from surehand.handler import Handler
from surehand.server import endpoint, grpc_codec
from surehand.server.asgi import to_http
from surehand.server.model import PooledModel
from surehand.workers.launch import on_thread
from surehand.workers.pool import WorkerPool

_KSERVE_HOOKS = ("preprocess", "validate", "predict", "postprocess")


@dataclass(frozen=True)
class _Given:
    handler: type[Handler]

    def __call__(self) -> type[Handler]:
        return self.handler


class KServeModel(PooledModel):
    """Loads `handler` once in each process that serves it, and runs it on one thread there.

    `config` is a `model-config.yaml`. `options` and `settings` override its two sections.
    """

    def __init__(
        self,
        name: str,
        handler: type[Handler],
        model_dir: str | os.PathLike[str] = ".",
        *,
        config: str | os.PathLike[str] | None = None,
        options: Mapping[str, Any] | None = None,
        **settings: Any,
    ) -> None:
        if not (isinstance(handler, type) and issubclass(handler, Handler)):
            raise TypeError("KServeModel takes a subclass of surehand.Handler, not an instance.")
        if not Path(model_dir).is_dir():
            raise SetupError(f"There is no folder at {model_dir}. Check model_dir.")
        chosen = config_from_arguments(config, options, settings, "KServeModel")
        self._spec = ModelSpec(_Given(handler), Path(model_dir).resolve(), chosen)
        self._children = 0
        super().__init__(name, self._make_pool(name, slot=0))
        self.engine = True

    def _make_pool(self, name: str, slot: int) -> WorkerPool:
        self._loader = Loader(self._spec, slot)
        one_thread = self._spec.config.with_settings({"workers": 1}).settings
        return WorkerPool(name, on_thread(self._loader), one_thread, hold_early=True)

    def start(self) -> None:
        log_to_stderr(self._pool.settings.log_format, self._pool.settings.log_level)
        self._pool.show_gauges()
        app.add_exception_handler(grpc_codec.Refusal, _answer_refusal)
        # A subclass's own KServe hooks run only behind KServe's own routes.
        if all(getattr(type(self), hook) is getattr(PooledModel, hook) for hook in _KSERVE_HOOKS):
            endpoint.add_inference_routes(app, self._pool)

    async def start_engine(self) -> None:
        # With several workers, KServe spawns them in this turn of the loop. This process then
        # serves only gRPC, so it loads only if a gRPC caller comes.
        await asyncio.sleep(0)
        if not self._children:
            self._pool.start()

    def __getstate__(self) -> dict[str, Any]:
        is_for_child = get_spawning_popen() is not None
        state = {key: value for key, value in vars(self).items() if key not in ("_pool", "_loader")}
        state.update(_children=0, _slot_as_child=self._children if is_for_child else None)
        self._children += is_for_child
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        slot = state.pop("_slot_as_child")
        self.__dict__.update(state)
        self._pool = self._make_pool(self.name, slot or 0)
        if slot is not None:
            # KServe calls nothing on the model in a child, so arriving is the cue to load.
            self.start()
            threading.Thread(target=self._load_early, daemon=True).start()

    def _load_early(self) -> None:
        with suppress(SetupError):  # The pool meets it again, and reports it.
            self._loader.engine()


async def _answer_refusal(_: object, refusal: grpc_codec.Refusal) -> Any:
    return to_http(error_response(refusal.error))
