"""Reads `model-config.yaml`, and applies overrides from the environment and from `--set`."""

from __future__ import annotations

import json
import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from surehand.core.errors import SetupError, nearest, quote
from surehand.core.logs import logger
from surehand.core.settings import (
    SETTING_NAMES,
    Settings,
    check_settings,
    normalize_name,
    settings_from_environment,
)

if TYPE_CHECKING:
    import yaml

FILE_NAME = "model-config.yaml"
CONFIG_NAMES = (FILE_NAME, "model-config.yml")
MAX_FILE_BYTES = 1_000_000
_MAX_VALUES = 1_000_000
_SECTIONS = ("surehand", "handler")


class YamlError(SetupError):
    def __init__(self, origin: str, problem: str, mark: Any = None) -> None:
        super().__init__(f"{origin}{f', line {mark.line + 1}' if mark else ''}: {problem}")
        self.problem = problem
        self.offset: int | None = mark.index if mark else None


@dataclass(frozen=True)
class ModelConfig:
    chosen: dict[str, Any] = field(default_factory=dict)
    """The settings that the user gave. They override the handler's class attributes."""
    options: dict[str, Any] = field(default_factory=dict)
    """The `handler:` section."""
    torchserve: dict[str, Any] = field(default_factory=dict)
    """The other top-level keys, which belong to TorchServe."""

    @property
    def settings(self) -> Settings:
        """The given settings and the defaults, without the handler's class attributes."""
        return Settings(**self.chosen)

    def with_settings(self, checked: Mapping[str, Any]) -> ModelConfig:
        return replace(self, chosen={**self.chosen, **checked})

    def overridden_by(self, other: ModelConfig) -> ModelConfig:
        return ModelConfig(
            {**self.chosen, **other.chosen},
            {**self.options, **other.options},
            {**self.torchserve, **other.torchserve},
        )

    def with_environment(self) -> ModelConfig:
        return self.with_settings(settings_from_environment())

    def with_assignments(self, assignments: Iterable[str]) -> ModelConfig:
        """Apply `--set key=value`, where `handler.key` names one of the handler's options."""
        config = self
        for assignment in assignments:
            key, equals, text = assignment.partition("=")
            if not equals:
                raise SetupError(f"--set takes key=value, not {quote(assignment)}.")
            section, dot, option = key.strip().partition(".")
            if dot and normalize_name(section) == "handler":
                config = replace(config, options={**config.options, option: _option_value(text)})
            else:
                config = config.with_settings(check_settings({key: text}, "--set"))
        return config

    def to_document(self) -> dict[str, Any]:
        return {**self.torchserve, "surehand": self.chosen, "handler": self.options}


def _option_value(text: str) -> Any:
    """Parse a list, a mapping, or a value spelled exactly as JSON spells it. Keep other text."""
    with suppress(ValueError, RecursionError):
        if json.dumps(json.loads(text), ensure_ascii=False) == text:
            return json.loads(text)
    if text[:1] + text[-1:] in ("[]", "{}"):
        with suppress(SetupError):
            return _parse_yaml(text.encode(errors="replace"), "--set")
    return text


def config_from_arguments(
    file: str | os.PathLike[str] | None,
    options: Mapping[str, Any] | None,
    settings: Mapping[str, Any],
    origin: str,
) -> ModelConfig:
    """Build the config of a class, such as `Client`, whose keyword arguments act like `--set`."""
    config = read_model_config(Path(file)) if file else ModelConfig()
    config = replace(config, options={**config.options, **(options or {})})
    return config.with_environment().with_settings(check_settings(settings, origin))


def config_file_in(folder: Path) -> Path | None:
    for path in (folder / name for name in CONFIG_NAMES):
        if path.is_file():
            return path
    # This is only a warning, because some libraries save their own config under this name.
    if (folder / "model_config.yaml").is_file():
        logger.warning("Not reading model_config.yaml. surehand's file is %s.", FILE_NAME)
    return None


def read_model_config(path: Path) -> ModelConfig:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise SetupError(f"Cannot read the config {path}: {error.strerror}.") from None
    return parse_model_config(content, str(path))


def parse_model_config(content: bytes, origin: str) -> ModelConfig:
    if len(content) > MAX_FILE_BYTES:
        raise SetupError(f"{origin} is over {MAX_FILE_BYTES:,} bytes. Move data to its own file.")
    return config_from_document(_parse_yaml(content, origin), origin)


def config_from_document(document: object, origin: str) -> ModelConfig:
    sections: dict[str, dict[str, Any]] = {}
    rest: dict[str, Any] = {}
    for key, value in _mapping(document, origin).items():
        name = normalize_name(key)
        if name in sections:
            raise SetupError(f'{origin}: "{name}:" is given twice. Keep one.')
        if name in _SECTIONS:
            sections[name] = _mapping(value, f'{origin}: "{name}:"')
        elif setting := nearest(name, SETTING_NAMES, cutoff=0.9):
            raise SetupError(
                f'{origin}: {setting} has no effect at the top. Indent it under "surehand:".'
            )
        elif section := nearest(name, _SECTIONS, cutoff=0.8):
            raise SetupError(f'{origin}: unknown section {quote(key)}. Did you mean "{section}"?')
        else:
            rest[key] = value
    chosen = check_settings(sections.get("surehand", {}), origin)
    if "minWorkers" in rest and "workers" not in chosen:
        chosen.update(check_settings({"workers": rest["minWorkers"]}, f"{origin}: minWorkers"))
    return ModelConfig(chosen, sections.get("handler", {}), rest)


def _mapping(value: object, origin: str) -> dict[str, Any]:
    if value is None:
        return {}
    if not isinstance(value, dict):
        raise SetupError(f'{origin} must hold "key: value" lines, with a space after the colon.')
    return value


def _parse_yaml(content: bytes, origin: str) -> Any:
    import yaml

    with yaml_errors(content, origin):
        root = compose_yaml(content)
        for _, key in repeated_keys(root):
            problem = f"{quote(key.value)} is given twice"
            raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
        return root and yaml.SafeLoader("").construct_document(root)


def compose_yaml(content: bytes | str) -> yaml.Node | None:
    """Parse YAML into nodes that know their positions. Refuse aliases that expand too far."""
    import yaml

    sizes: dict[yaml.Node, int] = {}

    def size(node: yaml.Node) -> int:
        if node not in sizes:
            sizes[node] = _MAX_VALUES  # A node that contains itself then exceeds the limit.
            sizes[node] = 1 + sum(map(size, _children(node)))
        if sizes[node] > _MAX_VALUES:
            problem = f"its aliases expand to over {_MAX_VALUES:,} values"
            raise yaml.MarkedYAMLError(problem=problem, problem_mark=node.start_mark)
        return sizes[node]

    root: yaml.Node | None = yaml.compose(content, yaml.SafeLoader)
    if root:
        size(root)
    return root


def repeated_keys(root: yaml.Node | None) -> Iterator[tuple[yaml.Node, yaml.Node]]:
    """Yield each pair of keys that have the same name in one mapping, the earlier one first."""
    waiting = [root] if root else []
    seen = set(waiting)
    while waiting:
        node = waiting.pop()
        keys: dict[str, yaml.Node] = {}
        for key, _ in node.value if node.id == "mapping" else ():  # type: ignore[attr-defined]
            if isinstance(key.value, str):
                if key.value in keys:
                    yield keys[key.value], key
                keys[key.value] = key
        waiting += [child for child in _children(node) if child not in seen]
        seen.update(_children(node))


def _children(node: yaml.Node) -> list[yaml.Node]:
    if isinstance(node.value, str):
        return []
    return [part for each in node.value for part in (each if isinstance(each, tuple) else [each])]


@contextmanager
def yaml_errors(content: bytes, origin: str) -> Iterator[None]:
    """Turn whatever PyYAML raises into an error that names the cause."""
    import yaml

    try:
        yield
    except yaml.MarkedYAMLError as error:
        mark = error.problem_mark
        is_at_tab = mark and mark.buffer and mark.buffer.startswith("\t", mark.pointer)
        advice = " Indent with spaces, not tabs." if is_at_tab else ""
        if "\N{NO-BREAK SPACE}".encode() in content:
            advice = " The file has a no-break space, which YAML does not count as a space."
        problem = f"not valid YAML: {error.problem}.{advice}"
        raise YamlError(origin, problem, mark) from None
    except yaml.reader.ReaderError as error:
        raise YamlError(origin, f"it is not text ({error.reason}). Save it as UTF-8.") from None
    except RecursionError:
        raise YamlError(origin, "it is nested too deeply to read.") from None
    except (ValueError, LookupError, AttributeError, OverflowError, TypeError) as error:
        # PyYAML lets these through for a date such as 2024-13-45, or a tag on the wrong text.
        raise YamlError(origin, f"not valid YAML: {error}. Quote the value.") from None
