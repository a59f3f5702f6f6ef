"""`--fix`. Fixes are tried and applied in memory, and each file is then replaced once.

A fix is left to the user if it would cause a new error or weaken security. A typo may be all that
has kept a port closed or tokens on.
"""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field, replace
from pathlib import Path

from surehand.check.context import ContextLoader, LintContext
from surehand.check.findings import CODES, Finding
from surehand.check.listeners import listeners_of
from surehand.check.rules import findings_for
from surehand.core.errors import SetupError
from surehand.torchserve_files.location import Location, read_file
from surehand.torchserve_files.properties import Config, parse_config
from surehand.torchserve_files.writing import locked, write_atomically


@dataclass(frozen=True)
class AppliedFix:
    code: str
    file: str
    line: int | None
    summary: str


@dataclass
class PendingEdits:
    """The fixed contents of the files, held in memory until `save`."""

    applied: list[AppliedFix] = field(default_factory=list)
    _contents: dict[Path, bytes] = field(default_factory=dict)
    _originals: dict[Path, bytes] = field(default_factory=dict)

    def read(self, path: Path) -> bytes:
        return self._contents[path] if path in self._contents else read_file(path)

    def fork(self) -> PendingEdits:
        return PendingEdits(_contents=dict(self._contents))

    def apply(self, findings: list[Finding]) -> bool:
        """Apply the fixes of the first code, in one file. The caller must then lint again."""
        fixable = [(each, each.fix) for each in findings if each.fix and each.is_fixable]
        if not fixable:
            return False
        first, its_fix = min(fixable, key=lambda pair: CODES.index(pair[0].code))
        source = its_fix.place.source
        parts, done_to = [], -1
        for finding, fix in sorted(fixable, key=lambda pair: pair[1].place.start):
            is_alike = finding.code == first.code and fix.place.source is source
            if is_alike and fix.place.start > done_to:
                parts += [source.text[max(done_to, 0) : fix.place.start], fix.text]
                done_to = fix.place.end
                self.applied += [
                    AppliedFix(finding.code, source.name, finding.place.line, fix.summary)
                ]
        assert source.path
        self._originals.setdefault(source.path, source.content)
        self._contents[source.path] = "".join([*parts, source.text[done_to:]]).encode(source.codec)
        return True

    def save(self) -> None:
        for path, content in self._contents.items():
            try:
                with locked(path.resolve().parent):
                    if read_file(path) not in (self._originals[path], content):
                        raise SetupError(f"{path} changed while it was checked. Run --fix again.")
                    write_atomically(path.resolve(), content)
            except OSError as error:
                raise SetupError(f"Cannot fix {path}: {error.strerror}.") from None


_RISKY_KEYS = (
    "disable_token_authorization",
    "enable_model_api",
    "install_py_dep_per_model",
    "enable_envvars_config",
    "use_env_allowed_urls",
)


def lint(context: LintContext) -> list[Finding]:
    """Run every rule, and withhold the fixes that would weaken security or lose a variable."""
    return [_without_risky_fix(finding, context.config) for finding in findings_for(context)]


def _without_risky_fix(finding: Finding, config: Config) -> Finding:
    fix, source = finding.fix, config.source
    # A file that TorchServe cannot read has never protected anything.
    if not (fix and fix.place.source is source and config.is_readable):
        return finding
    for value in (entry.place for entry in config.entries if entry.is_substituted):
        is_touched = value.start <= fix.place.end and fix.place.start <= value.end
        if is_touched and not fix.text.startswith(f"# {fix.place.text}"):
            return _as_manual_fix(finding, "changes a value that has a variable in it")
    # Include the next line, which a trailing backslash may have joined to this one.
    end = fix.place.whole_lines.end + len(source.line_end)
    lines = Location(source, fix.place.start, min(end, len(source.text))).whole_lines
    head, tail = source.text[lines.start : fix.place.start], source.text[fix.place.end : lines.end]
    if opened := _exposed_by(head + fix.text + tail) - _exposed_by(lines.text):
        return _as_manual_fix(finding, min(opened))
    return finding


def _as_manual_fix(finding: Finding, harm: str) -> Finding:
    return replace(finding, fix=None, help=f"{finding.help}; by hand, since that {harm}")


def _exposed_by(lines: str) -> set[str]:
    config = parse_config(lines.encode("latin-1"), Path(), substitute=True, trim=False)
    public = (api for api, listener in listeners_of(config).items() if listener.is_public)
    return {
        *(f"opens {api} to the network" for api in public),
        *(f"turns on {key}" for key in _RISKY_KEYS if config.is_on(key)),
    }


_MAX_SINGLE_CHECKS = 8
"""More fixes of one kind than this are first tried together, since each try is a whole check."""
_MAX_FOLLOW_UPS = 4


@dataclass(frozen=True)
class FixVerifier:
    """Tries each fix on a copy of the files, and withholds one that causes a new error."""

    loader: ContextLoader
    pending: PendingEdits
    context: LintContext
    findings: list[Finding]

    def without_harmful_fixes(self) -> list[Finding]:
        kinds: dict[object, list[Finding]] = {}
        for each in self.findings:
            # A fix that lets the server start cannot cause errors. It can only reveal them.
            if each.fix and each.is_fixable and not each.is_fatal:
                kinds.setdefault((each.code, each.fix.place.source), []).append(each)
        held = {old: new for kind in kinds.values() for old, new in self._withheld(kind).items()}
        return [held.get(each, each) for each in self.findings]

    def _withheld(self, kind: list[Finding]) -> dict[Finding, Finding]:
        held: dict[Finding, Finding] = {}
        if len(kind) > _MAX_SINGLE_CHECKS and not self._error_from(kind):
            return held
        harmless: list[Finding] = []
        for each in kind:
            if error := self._error_from([each]) or (
                self._error_from([*harmless, each]) if harmless else None
            ):
                held[each] = _as_manual_fix(each, f"causes {error.code}: {error.message}")
            else:
                harmless.append(each)
        return held

    def _error_from(self, fixed: list[Finding]) -> Finding | None:
        pending, new = self.pending.fork(), fixed
        loader = replace(self.loader, read=pending.read)
        # A renamed key's value may have its own fault, which `--fix` would go on to repair.
        for _ in range(_MAX_FOLLOW_UPS):
            if not pending.apply(new):
                break
            after = loader.load()
            if _served(after) - _served(self.context):
                return None  # A newly loaded model's errors were there before the fix.
            new = self._new_errors(lint(after))
        return next(iter(new), None)

    def _new_errors(self, after: list[Finding]) -> list[Finding]:
        """Find new errors by code and file, since a fix moves lines and changes messages."""
        more = _errors_in(after) - _errors_in(self.findings)
        return [each for each in after if each.severity == "error" and _kind(each) in more]


def _errors_in(findings: list[Finding]) -> Counter[tuple[str, str]]:
    return Counter(_kind(each) for each in findings if each.severity == "error")


def _kind(finding: Finding) -> tuple[str, str]:
    return finding.code, finding.place.source.name


def _served(context: LintContext) -> set[str]:
    return {model.load.url for model in context.models if context.config.loads_models}
