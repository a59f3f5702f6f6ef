"""A `config.properties`: its entries, and the JSON in two of them."""

from __future__ import annotations

import os
import re
from dataclasses import dataclass, field, replace
from pathlib import Path

from surehand.core.errors import SetupError
from surehand.torchserve_files.gson import BadJson, Document, parse_json
from surehand.torchserve_files.keys import (
    INT,
    JSON_KEYS,
    MMS_ONLY,
    MMS_PROPERTIES,
    PROPERTIES,
    variable_for,
)
from surehand.torchserve_files.properties import BadEscape, Property, parse_properties
from surehand.torchserve_files.source import Location, Node, SourceFile, wide_codec

VARIABLE = re.compile(r"\$\$([^$]+[^$])\$\$")
_MOST_ENTRIES = 10_000
_JSON_FRAGMENT = re.compile(r"""["'{}\[\],]""")


@dataclass
class Config:
    source: SourceFile
    entries: list[Property] = field(default_factory=list)
    """All that the file gives, in order."""
    bad_escape: Location | None = None
    in_effect: dict[str, Property] = field(default_factory=dict)
    """The last entry for each key, or the `TS_*` variable that overrides it."""
    json: dict[str, Document | BadJson] = field(default_factory=dict)
    spilled: dict[str, list[Property]] = field(default_factory=dict)
    """The lines after broken JSON that look like the rest of it."""

    def text(self, key: str, default: str = "") -> str:
        return self.in_effect[key].value if key in self.in_effect else default

    def is_on(self, key: str, default: bool = False) -> bool:
        return self.text(key, str(default)).lower() == "true"

    def root(self, key: str) -> Node | None:
        document = self.json.get(key)
        return document.root if isinstance(document, Document) else None

    @property
    def is_readable(self) -> bool:
        return not (self.bad_escape or wide_codec(self.source.content))

    @property
    def loads_models(self) -> bool:
        return bool(self.text("load_models")) or "model_snapshot" in self.in_effect

    @property
    def lists_models(self) -> bool:
        """Whether it names each archive that it loads."""
        is_all = self.text("load_models").lower() in ("", "all")
        return "model_snapshot" in self.in_effect or not is_all

    @property
    def is_for_mms(self) -> bool:
        """It has a key that only Multi Model Server reads, and none that only TorchServe does."""
        given = {entry.name for entry in self.entries}
        return bool(given & set(MMS_ONLY)) and given & PROPERTIES.keys() <= MMS_PROPERTIES

    @property
    def is_for_kserve(self) -> bool:
        return self.text("model_store").startswith("/mnt/models")


def parse_config(content: bytes, path: Path, fills_in: bool = False) -> Config:
    """`fills_in` puts in each `$$VARIABLE$$` that is set, for a server that starts here."""
    config = Config(SourceFile(str(path), content.decode("latin-1"), "latin-1", path))
    if wide_codec(content):
        return config
    try:
        for entry in parse_properties(config.source):
            config.entries.append(_filled_in(entry) if fills_in else entry)
            if len(config.entries) > _MOST_ENTRIES:
                raise SetupError(f"{path} has over {_MOST_ENTRIES:,} keys, too many for a config.")
    except BadEscape as error:
        config.bad_escape = error.place
    config.in_effect = {entry.name: entry for entry in config.entries}
    if config.text("load_models").count(",") > _MOST_ENTRIES:
        raise SetupError(f"{path} loads over {_MOST_ENTRIES:,} models, too many to check.")
    if config.is_on("enable_envvars_config"):
        config.in_effect.update(_from_environment(config))
    for key in JSON_KEYS:
        if (given := config.in_effect.get(key)) and not given.value.startswith("$$"):
            try:
                config.json[key] = parse_json(given.value, given.locate)
            except BadJson as error:
                config.json[key] = error
                config.spilled[key] = _spilled(config.entries[config.entries.index(given) + 1 :])
    return config


def _filled_in(entry: Property) -> Property:
    value = VARIABLE.sub(lambda match: os.environ.get(match[1], match[0]), entry.value)
    if PROPERTIES.get(entry.name) is INT:  # TorchServe would not start with a space after one.
        value = value.strip()
    if value == entry.value:
        return entry
    starts, ends = ([at] * len(value) for at in (entry.place.start, entry.place.end))
    return replace(entry, value=value, offsets=starts, ends=ends)


def _from_environment(config: Config) -> dict[str, Property]:
    entries = {}
    for key in PROPERTIES:
        variable = variable_for(key)
        if key == "allowed_urls" and not config.is_on("use_env_allowed_urls"):
            continue
        if variable and variable in os.environ:
            source = SourceFile("the environment", f"{variable}={os.environ[variable]}")
            start, end = len(variable) + 1, len(source.text)
            places = Location(source, 0, start - 1), Location(source, start, end)
            offsets = range(start, end), range(start + 1, end + 1)
            entries[key] = Property(key, os.environ[variable], *places, *offsets)
    return entries


def _spilled(following: list[Property]) -> list[Property]:
    for count, entry in enumerate(following):
        if not _JSON_FRAGMENT.match(entry.name):
            return following[:count]
    return following
