"""One model handler and one archive, for TorchServe and KServe.

The public API is `__all__` and `surehand.testing`. Every other module is private.
"""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from surehand.devices.placement import place
    from surehand.errors import InvalidInput
    from surehand.handler import Handler
    from surehand.models.huggingface.text_classifier import TextClassifier
    from surehand.server.embedded import KServeModel

__version__ = "0.1.0"

__all__ = ["Handler", "InvalidInput", "KServeModel", "TextClassifier", "place"]

_HOMES = {
    "Handler": "handler",
    "InvalidInput": "errors",
    "KServeModel": "server.embedded",
    "TextClassifier": "models.huggingface.text_classifier",
    "place": "devices.placement",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'surehand' has no attribute {name!r}")
    return getattr(import_module(f"surehand.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
