"""`--fix`: the fixes are made in memory, and each file is then replaced once."""

from __future__ import annotations

import os
import shutil
import tempfile
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from surehand.check.findings import CODES, Finding
from surehand.core.errors import SetupError
from surehand.torchserve_files.location import read_file


@dataclass(frozen=True)
class Mended:
    code: str
    file: str
    line: int | None
    summary: str


@dataclass
class Drafts:
    mended: list[Mended] = field(default_factory=list)
    _contents: dict[Path, bytes] = field(default_factory=dict)

    def read(self, path: Path) -> bytes:
        return self._contents[path] if path in self._contents else read_file(path)

    def fork(self) -> Drafts:
        return Drafts(_contents=dict(self._contents))

    def apply(self, findings: list[Finding]) -> bool:
        """Make the first kind of fix, in one file. What follows depends on reading it again."""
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
                self.mended += [Mended(finding.code, source.name, finding.place.line, fix.summary)]
        assert source.path
        self._contents[source.path] = "".join([*parts, source.text[done_to:]]).encode(source.codec)
        return True

    def save(self) -> None:
        for path, content in self._contents.items():
            try:
                _replace(path.resolve(), content)
            except OSError as error:
                raise SetupError(f"Cannot fix {path}: {error.strerror}.") from None


def _replace(path: Path, content: bytes) -> None:
    before = path.stat()
    with tempfile.TemporaryDirectory(prefix=".surehand-", dir=path.parent) as folder:
        draft = Path(folder, path.name)
        with draft.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        with suppress(PermissionError):
            os.chown(draft, before.st_uid, before.st_gid)
        shutil.copymode(path, draft)
        draft.replace(path)
