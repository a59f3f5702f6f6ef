"""The base class of every ready-made handler, and the helpers that they all use."""

from __future__ import annotations

import json
from collections.abc import Hashable, Iterable, Sequence
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Callable, ClassVar, TypeVar

from surehand.core.errors import InvalidInput, SetupError, quote, suggest
from surehand.handler import Handler

_PACKAGES = {"PIL": "pillow", "imblearn": "imbalanced-learn", "sklearn": "scikit-learn"}

_Number = TypeVar("_Number", int, float)
_Item = TypeVar("_Item")
_Result = TypeVar("_Result")


class ReadyMade(Handler):
    """A handler that ships with surehand. `_option_types` declares its `handler:` options."""

    _option_types: ClassVar[dict[str, type]] = {}

    def _check_options(self) -> None:
        for name, value in self.options.items():
            # The commands read trust_remote_code before they know which handler a folder gets.
            kind = {"trust_remote_code": bool, **self._option_types}.get(name)
            # A user's subclass may read options of its own, so it accepts unknown ones.
            if kind is None and is_built_in(type(self)):
                hint = suggest(str(name), self._option_types)
                raise SetupError(f"handler: unknown option {quote(name)}. {hint}")
            if kind and type(value) is not kind and (kind, type(value)) != (float, int):
                raise SetupError(f"handler: {name} must be a {kind.__name__}, not {quote(value)}.")

    def _overrides(self, name: str) -> bool:
        """Return whether a user's subclass defines this attribute."""
        return any(name in vars(cls) for cls in type(self).__mro__ if not is_built_in(cls))


def is_built_in(cls: type) -> bool:
    return cls.__module__.startswith("surehand.")


def package_of(module: str) -> str:
    return _PACKAGES.get(module, module.replace("_", "-"))


def check_installed(module: str, extra: str = "") -> None:
    if not find_spec(module):
        package = package_of(module)
        by_extra = f', or install surehand with its "{extra}" extra' if extra else ""
        raise SetupError(
            f"This model needs {package}, which is not installed: run `pip install {package}`"
            f"{by_extra}."
        )


def require(module: str, extra: str) -> Any:
    """Import a library, or raise a SetupError that names the extra which installs it."""
    check_installed(module, extra)
    return import_module(module)


def read_json(path: Path) -> Any:
    """Parse a JSON file of a model folder. A missing file gives an empty dict."""
    if not path.is_file():
        return {}
    try:
        return json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise SetupError(f"{path}: not valid JSON: {error}.") from None


def read_object(path: Path) -> dict[str, Any]:
    """Like `read_json`, but a file that holds anything other than an object gives an empty dict."""
    value = read_json(path)
    return value if isinstance(value, dict) else {}


def in_groups(
    run: Callable[[list[_Item]], Iterable[_Result]],
    items: Sequence[_Item],
    keys: Iterable[Hashable],
) -> list[_Result]:
    """Call `run` once for each group of items with equal keys, and keep the items' order.

    This is for a chunk whose items cannot all share one pass through the model.
    """
    groups: dict[Hashable, list[int]] = {}
    for position, key in enumerate(keys):
        groups.setdefault(key, []).append(position)
    results: dict[int, _Result] = {}
    for positions in groups.values():
        results.update(zip(positions, run([items[position] for position in positions])))
    return [results[position] for position in range(len(items))]


def check_range(name: str, value: _Number, minimum: float, maximum: float) -> _Number:
    """Return the value, or answer the request with a 400 if it is out of range."""
    if not minimum <= value <= maximum:
        raise InvalidInput(f"{name} must be from {minimum:,} to {maximum:,}")
    return value
