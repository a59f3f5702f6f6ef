"""The reader of `model-config.yaml` as TorchServe sees it, with the location of each key.

surehand's own sections of the file are interpreted by `core.model_config`.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from surehand.core.errors import SetupError
from surehand.core.model_config import YamlError, compose_yaml, repeated_keys, yaml_errors
from surehand.torchserve_files.location import Location, Node, SourceFile, wide_encoding

_LEVELS_PLACED = 2


@dataclass
class ModelYaml:
    source: SourceFile
    root: Node | None = None
    """The top-level node. It is None if the file is empty, invalid or not UTF-8."""
    document: Any = None
    error: YamlError | None = None
    repeated: list[tuple[Location, Location]] = field(default_factory=list)
    """Each key that appears twice, as the locations of the earlier and the later one."""

    @property
    def fields(self) -> dict[str, Node]:
        return self.root.fields if self.root else {}

    @property
    def is_utf8(self) -> bool:
        return self.source.codec == "utf-8"

    def require_utf8(self) -> None:
        if not self.is_utf8:
            raise SetupError(f"{self.source.name} is not UTF-8. Save it so, and pack it again.")


def parse_model_yaml(content: bytes, name: str, path: Path | None = None) -> ModelYaml:
    """Parse without raising. As in TorchServe, the last of two equal keys wins."""
    is_utf8 = not wide_encoding(content) and content.decode(errors="replace").encode() == content
    codec = "utf-8" if is_utf8 else "latin-1"
    result = ModelYaml(SourceFile(name, content.decode(codec), codec, path))
    try:
        with yaml_errors(content, name):
            root = compose_yaml(result.source.text if is_utf8 else content)
            for earlier, later in repeated_keys(root) if is_utf8 else ():
                result.repeated += [(_place(result.source, earlier), _place(result.source, later))]
            result.document = root and yaml.SafeLoader("").construct_document(root)
    except YamlError as error:
        result.error = error if is_utf8 else None  # The encoding is the fault to report.
    if is_utf8 and result.document is not None and root:
        result.root = _node(result.source, root, root, result.document, _LEVELS_PLACED)
    return result


def _node(source: SourceFile, key: yaml.Node, node: yaml.Node, value: Any, levels: int) -> Node:
    if isinstance(value, dict) and levels:
        value = {
            name.value: _node(source, name, child, value.get(name.value), levels - 1)
            for name, child in node.value
            if isinstance(name.value, str)
        }
    elif isinstance(value, dict):
        value = {}
    return Node(value, _place(source, node), _place(source, key))


def _place(source: SourceFile, node: yaml.Node) -> Location:
    return Location(source, node.start_mark.index, node.end_mark.index)
