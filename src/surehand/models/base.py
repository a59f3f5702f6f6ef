"""What every ready-made handler shares."""

from __future__ import annotations

from dataclasses import dataclass
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any, ClassVar

from surehand.core.errors import RequestError, SetupError, quote, suggest
from surehand.core.schema.text import decode_text, parse_json
from surehand.handler import Handler

_PACKAGES = {"PIL": "pillow"}


class ReadyMade(Handler):
    _option_types: ClassVar[dict[str, type]] = {}

    def _check_options(self) -> None:
        for name, value in self.options.items():
            kind = self._option_types.get(name)
            # A person's subclass may read options of its own.
            if kind is None and _is_ours(type(self)):
                hint = suggest(str(name), self._option_types)
                raise SetupError(f"handler: unknown option {quote(name)}. {hint}")
            if kind and type(value) is not kind and (kind, type(value)) != (float, int):
                raise SetupError(f"handler: {name} must be a {kind.__name__}, not {quote(value)}.")

    def _overrides(self, name: str) -> bool:
        """Whether a person's subclass sets this attribute."""
        return any(name in vars(cls) for cls in type(self).__mro__ if not _is_ours(cls))


def _is_ours(cls: type) -> bool:
    return cls.__module__.startswith("surehand.")


@dataclass(frozen=True)
class CatalogEntry:
    """A ready-made handler, as the command line knows it without importing its library."""

    class_name: str
    """As the top-level package exports it."""
    modules: tuple[str, ...]
    """The libraries that it imports, besides torch."""
    extra: str

    def check_installed(self) -> None:
        for module in self.modules:
            _check_installed(module, self.extra)


def _check_installed(module: str, extra: str) -> None:
    if not find_spec(module):
        package = _PACKAGES.get(module, module.replace("_", "-"))
        raise SetupError(
            f"This model needs {package}, which is not installed: run `pip install {package}`, "
            f'or install surehand with its "{extra}" extra.'
        )


def require(module: str, extra: str) -> Any:
    _check_installed(module, extra)
    return import_module(module)


def read_json(path: Path) -> Any:
    """A model folder's JSON file, or an empty dict if there is no such file."""
    if not path.is_file():
        return {}
    try:
        return parse_json(decode_text(path.read_bytes()))
    except RequestError as error:
        raise SetupError(f"{path}: {error}.") from None
