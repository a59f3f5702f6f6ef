"""The settings, their defaults, and how each one is parsed."""

from __future__ import annotations

import math
import numbers
import os
import re
import reprlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Callable

from surehand.core.errors import SetupError, quote, suggest
from surehand.core.logs import logger

_VARIABLE_PREFIX = "SUREHAND_"
_LARGEST = 2**31 - 1  # TorchServe reads these settings into Java ints.
MAX_TIMEOUT_SECONDS = 7 * 24 * 3600


@dataclass(frozen=True)
class Settings:
    max_batch_size: int = 32
    max_batch_cost: float | None = None
    max_concurrency: int = 64
    workers: int | None = None
    device: str = "auto"
    threads: int | None = None
    timeout: float = 600
    chunk_timeout: float = 120
    max_items: int = 100_000
    max_body_bytes: int = 100_000_000
    max_queue: int = 100_000
    max_queue_bytes: int = 250_000_000
    runtime: str = "eager"
    precision: str = "native"
    close_calls: float | None = None
    agreement: float | None = None
    log_format: str = "text"
    log_level: str = "info"
    error_details: bool = False
    call_url: str | None = None
    idle_timeout: float | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "chunk_timeout", min(self.chunk_timeout, self.timeout))


def _number(value: object, units: Mapping[str, float], largest: float) -> float | None:
    """Return the positive number in a value such as 30 or "30 s", or None if it has none."""
    if isinstance(value, str):
        match = re.fullmatch(r"\+?([\d_.]+(?:e[+-]?\d+)?)\s*([a-z]*)", value.strip().lower())
        try:
            value = float(match[1]) * {"": 1, **units}[match[2]] if match else None
        except (ValueError, KeyError):
            return None
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        return None
    number: Any = value
    if not 0 < number <= largest:
        return None
    return int(number) if number == math.floor(number) else float(number)


def _count(value: object) -> int:
    number = _number(value, {}, _LARGEST)
    if not isinstance(number, int):
        raise ValueError("a whole number of 1 or more")
    return number


def _cost(value: object) -> float:
    number = _number(value, {}, 1e18)
    if number is None:
        raise ValueError("a number above 0")
    return number


def _percentage(value: object) -> float:
    number = _number(value.strip().removesuffix("%") if isinstance(value, str) else value, {}, 100)
    if number is None or number <= 1:  # 0.995 is a share, given by mistake.
        raise ValueError("a percentage such as 99.5")
    return number


def _seconds(value: object) -> float:
    units = {"ms": 0.001, "s": 1, "m": 60, "min": 60, "h": 3600}
    number = _number(value, units, MAX_TIMEOUT_SECONDS)
    if number is None:
        raise ValueError("a number of seconds above 0 and up to a week, such as 30 or 2min")
    return number


def _size(value: object) -> int:
    units = {"b": 1, "kb": 1e3, "mb": 1e6, "gb": 1e9, "kib": 2**10, "mib": 2**20, "gib": 2**30}
    number = _number(value, units, _LARGEST)
    if number is None or number < 1:
        raise ValueError("a number of bytes up to 2GB, such as 5000000 or 5MB")
    return round(number)


def _one_of(pattern: str, wanted: str) -> Callable[[object], str]:
    def parse(value: object) -> str:
        word = value.strip().lower() if isinstance(value, str) else ""
        if not re.fullmatch(pattern, word):
            raise ValueError(wanted)
        return word

    return parse


def _server_url(value: object) -> str:
    pattern = r"https?://([a-z0-9._-]+|\[[0-9a-f:]+\])(:[0-9]{1,5})?/?"
    return _one_of(pattern, "a URL with no path, such as http://127.0.0.1:8080")(value).rstrip("/")


def _switch(value: object) -> bool:
    word = str(value).strip().lower()
    if word not in ("true", "yes", "on", "1", "false", "no", "off", "0"):
        raise ValueError("true or false")
    return word in ("true", "yes", "on", "1")


def _optional(parse: Callable[[object], Any]) -> Callable[[object], Any]:
    def parse_optional(value: object) -> Any:
        word = value.strip().lower() if isinstance(value, str) else None
        return None if value is None or word in ("auto", "none", "null") else parse(value)

    return parse_optional


_PARSERS: dict[str, Callable[[object], Any]] = {
    "max_batch_size": _count,
    "max_batch_cost": _optional(_cost),
    "max_concurrency": _count,
    "workers": _optional(_count),
    "device": _one_of(r"auto|cpu|mps|cuda(:[0-9]{1,3})?", "auto, cpu, cuda, cuda:N or mps"),
    "threads": _optional(_count),
    "timeout": _seconds,
    "chunk_timeout": _seconds,
    "max_items": _count,
    "max_body_bytes": _size,
    "max_queue": _count,
    "max_queue_bytes": _size,
    "runtime": _one_of(
        "eager|compile|onnx|ctranslate2", "eager (plain torch), compile, onnx or ctranslate2"
    ),
    "precision": _one_of(
        "native|float32|tf32|b?float16|int8", "native, float32, tf32, bfloat16, float16 or int8"
    ),
    "close_calls": _optional(_cost),
    "agreement": _optional(_percentage),
    "log_format": _one_of("text|json", "text or json"),
    "log_level": _one_of("debug|info|warning|error", "debug, info, warning or error"),
    "error_details": _switch,
    "call_url": _optional(_server_url),
    "idle_timeout": _optional(_seconds),
}
SETTING_NAMES = tuple(_PARSERS)


def normalize_name(name: object) -> str:
    return str(name).strip().lower().replace("-", "_")


def check_settings(values: Mapping[Any, object], origin: str) -> dict[str, Any]:
    """Parse settings and normalise their names. Errors start with `origin`, such as a path."""
    checked: dict[str, Any] = {}
    for key, value in values.items():
        name = normalize_name(key)
        if name not in _PARSERS:
            raise SetupError(f"{origin}: unknown setting {quote(key)}. {suggest(name, _PARSERS)}")
        if name in checked:
            raise SetupError(f"{origin}: {name} is given twice. Keep one.")
        try:
            checked[name] = _PARSERS[name](value)
        except ValueError as wanted:
            shown = reprlib.repr(value)
            raise SetupError(f"{origin}: {name} must be {wanted}, not {shown}.") from None
    return checked


def is_setting_variable(variable: str) -> bool:
    return variable.startswith(_VARIABLE_PREFIX)


def settings_from_environment() -> dict[str, Any]:
    found: dict[str, Any] = {}
    for variable, text in os.environ.items():
        if not is_setting_variable(variable) or not text.strip():
            continue
        name = normalize_name(variable[len(_VARIABLE_PREFIX) :])
        if name in _PARSERS:
            found.update(check_settings({name: text}, variable))
        else:
            # This is only a warning, because Kubernetes sets such variables for any service whose
            # name starts with surehand.
            logger.warning("Ignoring %s: no such setting. %s", variable, suggest(name, _PARSERS))
    return found
