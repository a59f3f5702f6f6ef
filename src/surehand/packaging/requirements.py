"""The packages that an archive needs, pinned to the versions that it was tried with."""

from __future__ import annotations

import json
import re
import sys
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name

from surehand.core.errors import SetupError, quote
from surehand.packaging.contents import follow_links
from surehand.repository.dependencies import Dependencies

FILE_NAME = "requirements.txt"
# The server already has these. The last two pin torch, so listing them would fetch a second one.
_SERVERS_OWN = {"surehand", "torchserve", "kserve", "torch", "torchvision", "torchaudio"}
_RUNTIME_PACKAGES = {"onnx": ["onnx", "onnxruntime"], "ctranslate2": ["ctranslate2"]}
_INCLUDE = re.compile(r"(?:-r|--requirement)[ =]*([^\0]+)")
# This matches a login in a URL, but not a ${TOKEN} that pip fills in from the environment.
_LOGIN = re.compile(r"(https?://)[^\s/@$]+@")


@dataclass(frozen=True)
class Requirements:
    lines: list[str]
    need_torch: bool
    """Whether pip would fetch torch for these packages if it could not see the server's."""

    def to_text(self) -> str:
        return "".join(f"{line}\n" for line in self.lines)


def requirements_of(
    dependencies: Dependencies, folder: Path, runtime: str = "eager"
) -> Requirements:
    """Pin the packages that the code imports, and those in a requirements.txt in `folder`."""
    modules = dependencies.all_modules() - sys.stdlib_module_names
    providers = metadata.packages_distributions() if modules else {}  # It is slow.
    wanted = [Requirement(name) for module in modules for name in providers.get(module, [])]
    wanted += map(Requirement, _RUNTIME_PACKAGES.get(runtime, []))
    by_name = {canonicalize_name(each.name): each for each in wanted + _listed(folder / FILE_NAME)}
    names = sorted(set(by_name) - _SERVERS_OWN)
    return Requirements([_pinned(by_name[name]) for name in names], _lead_to_torch(list(names)))


def _listed(path: Path, includers: tuple[Path, ...] = ()) -> list[Requirement]:
    if follow_links(path) in includers or not (includers or path.is_file()):
        return []
    try:
        content = path.read_bytes()
    except (OSError, ValueError):
        raise SetupError(
            f"{includers[-1] if includers else path}: cannot read {quote(path.name)}."
        ) from None
    # Package names are ASCII, so a byte that does not decode can only be in a comment or a typo.
    lines = content.decode(json.detect_encoding(content), "replace").splitlines()
    listed = []
    for number, line in enumerate(lines, 1):
        text = _LOGIN.sub(r"\1", line.partition(" #")[0].strip(" \t\\"))
        if included := _INCLUDE.fullmatch(text):
            listed += _listed(path.parent / included[1], (*includers, follow_links(path)))
        # pip's other options are dropped, because an index URL often holds a password.
        elif text and not text.startswith(("#", "-")):
            try:
                listed.append(Requirement(text.partition(" --")[0]))
            except InvalidRequirement:
                remedy = "write it as name, name==1.0 or name @ URL"
                raise SetupError(f"{path}, line {number}: {remedy}.") from None
    return listed


def _pinned(requirement: Requirement) -> str:
    try:
        version = metadata.version(requirement.name).partition("+")[0]
    except metadata.PackageNotFoundError:
        return str(requirement)
    if requirement.url or not requirement.specifier.contains(version, prereleases=True):
        return str(requirement)
    extras = f"[{','.join(sorted(requirement.extras))}]" if requirement.extras else ""
    marker = f"; {requirement.marker}" if requirement.marker else ""
    return f"{requirement.name}{extras}=={version}{marker}"


def _lead_to_torch(names: list[str]) -> bool:
    seen = set(names)
    while names:
        try:
            needed = [Requirement(text) for text in metadata.requires(names.pop()) or []]
        except (metadata.PackageNotFoundError, InvalidRequirement):
            return True  # An unknown package may depend on torch.
        found = {
            canonicalize_name(each.name)
            for each in needed
            if not each.marker or each.marker.evaluate({"extra": ""})
        }
        names += found - seen
        seen |= found
    return "torch" in seen
