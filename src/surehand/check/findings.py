"""What a rule reports."""

from __future__ import annotations

from dataclasses import dataclass

from surehand.torchserve_files.location import Location

# `--fix` works through the codes in this order, because an earlier fault can hide later ones.
CODES = (
    *("encoding", "syntax", "empty-yaml", "stray-text", "multi-line-json", "bad-json"),
    *("missing-archive", "unknown-model", "ignored-key", "bad-value", "missing-field"),
    *("model-count", "duplicate-model", "unset-variable", "overridden", "old-snapshot"),
    *("worker-count", "memory", "port-clash", "open-management", "envelope", "kserve-wrapper"),
    *("bad-archive", "missing-file", "bad-handler", "missing-module", "flattened-file"),
    *("clashing-file", "secret", "first-request-only", "preload", "needs-torchserve"),
    "unused-archive",
)


@dataclass(frozen=True)
class Fix:
    summary: str
    """What the fix did, in the past tense."""
    place: Location
    text: str
    """The text that replaces `place`."""


@dataclass(frozen=True)
class Finding:
    code: str
    place: Location
    message: str
    effect: str
    """What TorchServe will really do."""
    help: str
    fix: Fix | None = None
    is_error: bool = False
    is_fatal: bool = False
    """Whether it keeps the server from starting."""

    def __post_init__(self) -> None:
        assert self.code in CODES

    @property
    def severity(self) -> str:
        return "error" if self.is_error or self.is_fatal else "warning"

    @property
    def is_fixable(self) -> bool:
        return bool(self.fix and self.fix.place.source.path)
