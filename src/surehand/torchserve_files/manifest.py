"""What an archive's manifest says of its model."""

from __future__ import annotations

import json
import re
from contextlib import suppress
from typing import NamedTuple

from surehand.core.errors import SetupError, quote
from surehand.torchserve_files.members import MANIFEST, Members


class Manifest(NamedTuple):
    name: str
    version: str
    handler: str
    runtime: str
    config_file: str


def read_manifest(members: Members) -> Manifest:
    with suppress(LookupError, ValueError, TypeError, RecursionError):
        # Version 1.10 is not 1.1.
        document = json.loads(members.read(MANIFEST) or b"", parse_float=str, parse_int=str)
        model = document["model"]
        manifest = Manifest(
            model["modelName"],
            model["modelVersion"],
            model.get("handler") or "",
            document.get("runtime") or "python",
            model.get("configFile") or "",
        )
        if all(isinstance(each, str) for each in manifest):
            return manifest
    raise SetupError(f"{members.path} has no usable {MANIFEST}, so it is not a model archive.")


def read_config_file(members: Members, manifest: Manifest) -> bytes:
    """With none named, an empty mapping."""
    content = members.read(manifest.config_file) if manifest.config_file else b"{}"
    if content is None:
        raise SetupError(f"{members.path} has no {quote(manifest.config_file)}. Pack it again.")
    return content


def module_of(handler: str) -> str:
    """The manifest has `[folder/]module[.py][:function]`, and TorchServe drops the folder."""
    return handler.partition(":")[0].rpartition("/")[2].removesuffix(".py")


def version_order(version: str) -> list[tuple[int, str]]:
    """By its numbers, of any length, so that 1.10 comes after 1.9."""
    return [(len(digits), digits) for digits in re.findall(r"[1-9]\d*|0\b", version)]
