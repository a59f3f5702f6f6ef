"""The parts of AWS's `sagemaker_inference` package that scripts import, where it is missing."""

from __future__ import annotations

import importlib.util
import sys
from types import ModuleType
from typing import Any

from surehand.classic.sagemaker import formats

_PACKAGE = "sagemaker_inference"


class BaseInferenceToolkitError(Exception):
    """A script raises this to choose its response's status and body."""

    def __init__(self, status_code: int, message: str, phrase: str) -> None:
        super().__init__(status_code, message, phrase)
        self.status_code, self.message, self.phrase = status_code, message, phrase


class GenericInferenceToolkitError(BaseInferenceToolkitError):
    def __init__(self, status_code: int, message: str = "", phrase: str = "") -> None:
        message = message or "Invalid Request"
        super().__init__(status_code, message, phrase or message)


_MODULES: dict[str, dict[str, Any]] = {
    "content_types": {
        **{name: getattr(formats, name) for name in ("JSON", "CSV", "NPY", "NPZ", "ANY")},
        "OCTET_STREAM": "application/octet-stream",
        "UTF8_TYPES": formats.TEXT_TYPES,
    },
    "decoder": {"decode": formats.decode},
    "encoder": {"encode": formats.encode, "SUPPORTED_CONTENT_TYPES": formats.ANSWER_TYPES},
    "errors": {
        "BaseInferenceToolkitError": BaseInferenceToolkitError,
        "GenericInferenceToolkitError": GenericInferenceToolkitError,
        "UnsupportedFormatError": formats.UnsupportedFormatError,
    },
    "utils": {"parse_accept": formats.parse_accept},
}


def provide_if_missing() -> None:
    if _PACKAGE in sys.modules or importlib.util.find_spec(_PACKAGE):
        return
    package = sys.modules[_PACKAGE] = ModuleType(_PACKAGE)
    for name, contents in _MODULES.items():
        module = sys.modules[f"{_PACKAGE}.{name}"] = ModuleType(f"{_PACKAGE}.{name}")
        vars(module).update(contents)
        setattr(package, name, module)


def status_and_message(error: Any) -> tuple[int, str]:
    """The error's class is matched by name, since it may come from AWS's own package."""
    if any(each.__name__ == BaseInferenceToolkitError.__name__ for each in type(error).__mro__):
        return error.status_code, str(error.message)
    return 500, str(error) or type(error).__name__
