"""What a worker of Multi Model Server does otherwise than one of TorchServe, its descendant."""

from __future__ import annotations

import os
import sys
import time
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from surehand.adapters.mms.forks import is_forked, preload_slot
from surehand.adapters.mms.replies import lay_out
from surehand.adapters.torchserve.peers import count_workers
from surehand.adapters.torchserve.worker import Worker
from surehand.core.devices.capacity import usable_cores
from surehand.core.errors import SetupError
from surehand.core.model_config import ModelConfig, read_model_config

_BETWEEN_FORKS_SECONDS = 0.25


class MmsWorker(Worker):
    _response_timeout = 120 * 60

    def answer(self, batch: list[dict[str, Any]], context: Any) -> list[bytes]:
        bodies = super().answer(batch, context)
        lay_out(bodies, context)
        return bodies

    def _configure(self, context: Any, root: Path) -> ModelConfig:
        config = super()._configure(context, root)
        if _server_chose_one_thread():
            del os.environ["OMP_NUM_THREADS"]
            if "torch" in sys.modules and not config.settings.threads:  # It has read the variable.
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
        """The parent forks them one after another, so the first must wait to see the last."""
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
        return False  # All of a model's workers share one socket, so nothing tells.


def _server_chose_one_thread() -> bool:
    """The parent sets the variable unless the person has. /proc has those that it started with."""
    with suppress(OSError):
        given = b"\0" + Path("/proc/self/environ").read_bytes()
        return os.environ.get("OMP_NUM_THREADS") == "1" and b"\0OMP_NUM_THREADS=" not in given
    return False
