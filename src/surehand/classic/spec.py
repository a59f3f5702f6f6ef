"""The `ModelSpec` of a classic archive. The front end makes it without importing TorchServe."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from surehand.core.engine.loading import ModelSpec
from surehand.core.model_config import ModelConfig
from surehand.torchserve_files.registration import BY_ROUTE, Registration

# These envelopes read only the first request of a batch.
_UNBATCHED_ENVELOPES = ("kserve", "kservev2", BY_ROUTE)


@dataclass(frozen=True)
class _HandlerFactory:
    name: str
    registration: Registration

    def __call__(self) -> Any:
        from surehand.classic.handler import ClassicHandler

        # Error messages name a handler by its class, so the class takes the model's name.
        return type(self.name, (ClassicHandler,), {})(self.name, self.registration)

    def __str__(self) -> str:
        return "TorchServe"  # As in "Importing TorchServe failed"


def classic_spec(
    name: str, registration: Registration, root: Path, config: ModelConfig
) -> ModelSpec:
    if registration.envelope in _UNBATCHED_ENVELOPES:
        config = config.with_settings({"max_batch_size": 1})
    return ModelSpec(_HandlerFactory(name, registration), root, config, may_repeat_items=False)
