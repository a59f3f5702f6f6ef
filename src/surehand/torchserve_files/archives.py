"""A model archive, and a store of them."""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from surehand.adapters.record import METADATA_FILE, ArchiveMetadata, parse_metadata
from surehand.torchserve_files.code import Code
from surehand.torchserve_files.gson import BadJson, parse_json
from surehand.torchserve_files.manifest import module_of
from surehand.torchserve_files.members import MANIFEST, Members, holds_a_model, is_config
from surehand.torchserve_files.model_yaml import ModelYaml, parse_model_yaml
from surehand.torchserve_files.source import Location, Node, SourceFile

ENDINGS = (".mar", ".tar.gz", ".model")


@dataclass(eq=False)
class Archive:
    path: Path
    members: Members
    manifest: Node | None = None
    damage: str | None = None

    @property
    def place(self) -> Location:
        return Location(SourceFile(str(self.path)))

    def place_of(self, member: str) -> Location:
        return Location(SourceFile(f"{self.path}/{member}"))

    def declared(self, name: str) -> Node | None:
        """A field that the manifest gives for the model."""
        model = self.manifest.fields.get("model") if self.manifest else None
        node = model.fields.get(name) if model else None
        return node if node and node.value not in (None, "") else None

    def text(self, name: str) -> str:
        node = self.declared(name)
        return "" if not node else node.value if isinstance(node.value, str) else node.place.text

    @property
    def name(self) -> str:
        file = self.path.name
        stem = file.rpartition(".")[0] if ".mar" in file or ".model" in file else file
        return self.text("modelName") or re.sub(r"(?a)\W", "_", stem)

    @property
    def version(self) -> str:
        return self.text("modelVersion") or "1.0"

    @cached_property
    def yaml(self) -> ModelYaml | None:
        name = self.text("configFile")
        content = self.members.read(name)
        return None if content is None else parse_model_yaml(content, f"{self.path}/{name}")

    @cached_property
    def record(self) -> ArchiveMetadata | None:
        """What `surehand pack` says of it."""
        content = self.members.read(METADATA_FILE)
        return None if content is None else parse_metadata(content, str(self.path))

    @property
    def handler_module(self) -> str:
        return module_of(self.text("handler"))

    @cached_property
    def code(self) -> Code:
        handler = self.record.handler_file if self.record else f"{self.handler_module}.py"
        return Code(str(self.path), self.members, handler)

    @property
    def is_surehand(self) -> bool:
        """Otherwise it is classic: its handler was written for TorchServe."""
        names_function = ":" in self.text("handler")
        return bool(self.record) or (self.code.has_surehand_handler and not names_function)


def is_code_or_config(name: str, size: int) -> bool:
    """The files that an `Archive` looks into."""
    return name.endswith((".py", ".txt")) or is_config(name, size)


def archive_of(members: Members) -> Archive:
    path = members.path
    archive = Archive(path, members)
    if MANIFEST in archive.members.sizes:
        text = archive.members.texts.get(MANIFEST, b"").decode("utf-8-sig", "replace")
        source = SourceFile(f"{path}/{MANIFEST}", text)
        try:
            archive.manifest = parse_json(
                text, lambda start, end: Location(source, start, end)
            ).root
        except BadJson as error:
            archive.damage = f"{MANIFEST} is not valid JSON: {error}"
    return archive


def is_unpacked_archive(folder: Path) -> bool:
    """Not one that is a level down, since a store of one model looks just the same."""
    return (folder / MANIFEST).is_file()


@dataclass
class Store:
    path: Path
    opener: Callable[[Path], Archive]
    opened: dict[Path, Archive] = field(default_factory=dict)

    @cached_property
    def names(self) -> list[str]:
        """What `load_models=all` loads."""
        return sorted(
            each.name
            for each in self.path.iterdir()
            if not each.name.startswith(".")
            and (each.is_dir() or (each.is_file() and each.name.endswith(ENDINGS)))
        )

    def archives(self) -> list[Archive]:
        """Without the folders that hold no model."""
        paths = (self.path / name for name in self.names)
        return [self.open(path) for path in paths if path.is_file() or holds_a_model(path)]

    def find(self, url: str) -> Archive | None:
        """The archive that TorchServe takes a name in a config for."""
        if not url or ".." in url or "\0" in url or len(url.encode(errors="replace")) > 255:
            return None
        inside = self.path / re.split(r"[/\\]", url)[-1]
        if Path(url).is_absolute() and not inside.is_file() and Path(url).is_dir():
            return self.open(Path(url))
        is_there = inside != self.path and (inside.is_file() or inside.is_dir())
        return self.open(inside) if is_there else None

    def open(self, path: Path) -> Archive:
        if path not in self.opened:
            self.opened[path] = self.opener(path)
        return self.opened[path]
