"""What `--fix` leaves to a person: a slip may be all that has kept a port shut or tokens on."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path

from surehand.check.findings import Finding
from surehand.check.listeners import listeners_of
from surehand.torchserve_files.location import Location
from surehand.torchserve_files.properties import Config, parse_config

_SWITCHES = (
    "disable_token_authorization",
    "enable_model_api",
    "install_py_dep_per_model",
    "enable_envvars_config",
    "use_env_allowed_urls",
)


def without_risky_fix(finding: Finding, config: Config) -> Finding:
    fix, source = finding.fix, config.source
    # A file that TorchServe cannot read at all has never guarded anything.
    if not (fix and fix.place.source is source and config.is_readable):
        return finding
    # With the next line, which a backslash may have swallowed.
    end = fix.place.whole_lines.end + len(source.line_end)
    lines = Location(source, fix.place.start, min(end, len(source.text))).whole_lines
    head, tail = source.text[lines.start : fix.place.start], source.text[fix.place.end : lines.end]
    if opened := _opened_by(head + fix.text + tail) - _opened_by(lines.text):
        return left_to_a_person(finding, min(opened))
    return finding


def left_to_a_person(finding: Finding, harm: str) -> Finding:
    return replace(finding, fix=None, help=f"{finding.help}; by hand, since that {harm}")


def _opened_by(lines: str) -> set[str]:
    config = parse_config(lines.encode("latin-1"), Path())
    public = (api for api, listener in listeners_of(config).items() if listener.is_public)
    return {
        *(f"opens {api} to the network" for api in public),
        *(f"turns on {key}" for key in _SWITCHES if config.is_on(key)),
    }
