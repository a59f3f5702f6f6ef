"""Rules for an archive's manifest and the files in it."""

from __future__ import annotations

import re
import sys
from pathlib import PurePosixPath

from surehand.check.context import LintContext
from surehand.check.findings import Finding
from surehand.check.redaction import SECRET_WORD, shown
from surehand.check.rules.registry import Findings, archive_rule
from surehand.torchserve_files.archive import Archive
from surehand.torchserve_files.keys import RUNTIME
from surehand.torchserve_files.secret_files import (
    SECRET_TEXT,
    SMALL_FILE_BYTES,
    is_named_like_a_secret,
)

_NOT_LOADED = "TorchServe does not load this model"
_WORKER_NEEDS = {"ts", "torch", "yaml", "psutil", "packaging"}
_SECRET_ASSIGNMENT = re.compile(
    rf"""(?i)({SECRET_WORD}|key)\w{{0,40}}["']? ?[=:] ?["']?\w""".encode()
)


@archive_rule
def readable(archive: Archive, _: LintContext) -> Findings:
    runtime = archive.manifest.runtime
    problem = archive.damage
    if runtime and not RUNTIME.accepts(str(runtime.value)):
        problem = f"its runtime must be {RUNTIME.wanted}"
    if problem:
        help = "copy it again, or pack it again"
        yield Finding("bad-archive", archive.place, problem, _NOT_LOADED, help, is_error=True)


@archive_rule
def declared_files(archive: Archive, context: LintContext) -> Findings:
    is_installed = context.config.is_on("install_py_dep_per_model")
    for field in ("serializedFile", "modelFile", "configFile", "requirementsFile"):
        node, name = archive.manifest.field(field), archive.manifest.text(field)
        if node and not any(f"{file}/".startswith(f"{name}/") for file in archive.members.sizes):
            yield Finding(
                "missing-file",
                node.place,
                f"the manifest's {field}, {shown(name)}, is not in the archive",
                "whatever opens it fails, and with that the load",
                "pack it again",
                is_error=field != "requirementsFile" or is_installed,
            )


@archive_rule
def clashing_files(archive: Archive, _: LintContext) -> Findings:
    for name in archive.members.repeated:
        message, effect = (
            f"{shown(name)} is in the archive twice",
            "the last one replaces the other",
        )
        help = "give each a name of its own"
        yield Finding("clashing-file", archive.place_of(name), message, effect, help, is_error=True)
    for file in archive.members.sizes:
        module = re.fullmatch(r"(\w+)(\.py|/__init__\.py)", file)
        if module and module[1] in sys.stdlib_module_names | _WORKER_NEEDS:
            yield Finding(
                "clashing-file",
                archive.place_of(file),
                f"{shown(file)} has the name of the module {module[1]}",
                "the worker imports whichever it meets first, even for libraries",
                "rename it",
            )


@archive_rule
def secrets(archive: Archive, _: LintContext) -> Findings:
    for name in archive.members.sizes:
        path, text = PurePosixPath(name), archive.members.texts.get(name, b"")[:SMALL_FILE_BYTES]
        is_named_so = path.suffix != ".py" and is_named_like_a_secret(path.name)
        is_sure = bool(
            SECRET_TEXT.search(text) or (is_named_so and _SECRET_ASSIGNMENT.search(text))
        )
        if is_sure or is_named_so:
            yield Finding(
                "secret",
                archive.place_of(name),
                f"{shown(name)} {'holds' if is_sure else 'is named like'} a secret",
                "whoever gets the archive, or TorchServe's unpacked copy, can read it",
                "pack without it, and replace the secret",
                is_error=is_sure,
            )
