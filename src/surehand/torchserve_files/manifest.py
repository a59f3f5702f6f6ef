"""The reader of an archive's manifest, `MAR-INF/MANIFEST.json`."""

from __future__ import annotations

import re
from dataclasses import dataclass
from functools import partial

from surehand.torchserve_files.gson import BadJson, parse_json
from surehand.torchserve_files.location import Location, Node, SourceFile
from surehand.torchserve_files.members import MANIFEST, Members

_TEXT_FIELDS = ("modelName", "modelVersion", "handler", "configFile")


@dataclass(frozen=True)
class Manifest:
    root: Node | None = None
    """None if the archive has no manifest, or if the manifest is not JSON."""
    error: str | None = None

    @property
    def runtime(self) -> Node | None:
        return self.root.fields.get("runtime") if self.root else None

    def field(self, name: str) -> Node | None:
        """A field of the "model" object. A null or empty field counts as missing."""
        model = self.root.fields.get("model") if self.root else None
        node = model.fields.get(name) if model else None
        return node if node and node.value not in (None, "") else None

    def text(self, name: str) -> str:
        """The field as text. A number keeps its spelling, so version 1.10 does not become 1.1."""
        if not (node := self.field(name)):
            return ""
        return node.value if isinstance(node.value, str) else node.place.text

    @property
    def is_usable(self) -> bool:
        """Whether it describes a model, with no list or object where text belongs."""
        nodes = list(filter(None, map(self.field, _TEXT_FIELDS)))
        if not nodes:
            return False
        return not any(n and isinstance(n.value, (dict, list)) for n in (*nodes, self.runtime))


def read_manifest(members: Members) -> Manifest:
    if MANIFEST not in members.sizes:
        return Manifest()
    text = members.texts.get(MANIFEST, b"").decode("utf-8-sig", "replace")
    source = SourceFile(f"{members.path}/{MANIFEST}", text)
    try:
        return Manifest(parse_json(text, partial(Location, source)).root)
    except BadJson as error:
        return Manifest(error=f"{MANIFEST} is not valid JSON: {error}")


def module_of(handler: str) -> str:
    """The module in a handler field, `[folder/]module[.py][:function]`, without the folder."""
    return handler.partition(":")[0].rpartition("/")[2].removesuffix(".py")


def version_order(version: str) -> list[tuple[int, str]]:
    """A sort key that compares a version's numbers, so that 1.10 comes after 1.9."""
    return [(len(digits), digits) for digits in re.findall(r"[1-9]\d*|0\b", version)]
