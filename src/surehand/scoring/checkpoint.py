"""A run's results on disk, from which it resumes after being stopped at any moment.

Results are appended to a journal in JSON Lines, in the order of the rows. A .jsonl output is that
journal. A table is written from a hidden journal at the end, and renamed into place. A hidden
record beside the output holds the job's fingerprint and the run's lock, and gains a second line
just before a table is renamed.
"""

from __future__ import annotations

import fcntl
import json
import os
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import IO, Any

from surehand.core.errors import RequestError, SetupError
from surehand.core.protocol.messages import dump_json, error_document
from surehand.scoring.fingerprint import Fingerprint, record_path
from surehand.scoring.rows import file_digest

_SYNC_SECONDS = 5
_MAX_CODES = 100
_START_AGAIN = "Add --force to start again and replace it, or give another --output."


@dataclass
class Summary:
    rows: int = 0
    failures: dict[str, dict[str, Any]] = field(default_factory=dict)
    """For each code: its `count`, and the `row` and `error` of its first failure."""

    @property
    def failed(self) -> int:
        return sum(each["count"] for each in self.failures.values())

    def add_failure(self, row: int, error: str, code: str) -> None:
        if code not in self.failures and len(self.failures) >= _MAX_CODES:
            code = "other codes"
        self.failures.setdefault(code, {"count": 0, "row": row, "error": error})["count"] += 1


class Checkpoint:
    """A context in which this process alone works on an output."""

    def __init__(self, output: Path, is_table: bool) -> None:
        self.summary = Summary()
        self.is_finished = False
        """Whether the table is in place."""
        self.last_answered: int | None = None
        """The last of the resumed rows that has an answer."""
        self._name = output
        self._output = output.resolve()
        self._record_path = record_path(self._output)
        self._draft = Path(f"{self._record_path}-draft")
        self._is_table = is_table
        self._journal_path = Path(f"{self._record_path}-answers") if is_table else self._output
        self._whole_bytes = 0
        self._has_begun = False
        self._may_replace = True
        self._synced_at = time.monotonic()
        self._open_files = ExitStack()

    def __enter__(self) -> Checkpoint:
        self._output.parent.mkdir(parents=True, exist_ok=True)
        while True:
            self._record = self._record_path.open("a+b", buffering=0)
            try:
                fcntl.flock(self._record, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                self._record.close()
                raise SetupError(
                    f"Another run is writing {self._name}. Wait for it, or give another --output."
                ) from None
            except OSError:
                pass  # Some network file systems have no locks.
            if os.fstat(self._record.fileno()).st_nlink:  # The last holder may have removed it.
                return self
            self._record.close()

    def __exit__(self, *_: object) -> None:
        with self._record, self._open_files:
            if not os.fstat(self._record.fileno()).st_size:
                self._record_path.unlink()

    def resume(self, fingerprint: Fingerprint) -> None:
        """Take up any earlier run of this job, or refuse. This changes no file."""
        self._may_replace = has_output = _has_content(self._output)
        if not (has_output or _has_content(self._journal_path)):
            return
        self._record.seek(0)
        *lines, _ = self._record.read().split(b"\n")
        try:
            earlier, *endings = map(json.loads, lines)
            changed = fingerprint.difference_from(Fingerprint(**earlier))
        except (ValueError, TypeError):
            raise SetupError(
                f"{self._name} exists, and there is no record of a run that wrote it. "
                + _START_AGAIN
            ) from None
        if changed:
            raise SetupError(
                f"Cannot resume {self._name}: {changed} has changed since it was begun. "
                + _START_AGAIN
            )
        if not (self._is_table and has_output):
            self._read_journal()
        elif endings and endings[-1]["digest"] == file_digest(self._output):
            self.summary, self.is_finished = Summary(**endings[-1]["summary"]), True
            self._journal_path.unlink(missing_ok=True)  # A kill may have come just before this.
        else:
            raise self._edited("")

    def _read_journal(self) -> None:
        with self._journal_path.open("rb") as file:
            for line in file:
                row = self.summary.rows
                start = b'{"row":%d,' % row
                if not line.endswith(b"\n"):
                    # A power cut can leave zeros where the last write should be.
                    if start.startswith(line.rstrip(b"\0")[: len(start)]):
                        return
                    raise self._edited(f" at line {row + 1}")
                try:
                    result = json.loads(line)
                    if result["row"] != row:
                        raise ValueError
                    if "answer" in result:
                        self.last_answered = row
                    else:
                        self.summary.add_failure(row, result["error"], result["code"])
                except (ValueError, TypeError, KeyError, RecursionError):
                    raise self._edited(f" at line {row + 1}") from None
                self.summary.rows += 1
                self._whole_bytes += len(line)

    def _edited(self, where: str) -> SetupError:
        return SetupError(f"{self._name} is not as its run left it{where}. {_START_AGAIN}")

    def begin(self, fingerprint: Fingerprint) -> None:
        """Get ready to append. Unless rows were resumed, this discards any earlier output.

        Calling this again does nothing.
        """
        if self._has_begun:
            return
        self._has_begun = True
        with self._naming_output():
            if not self.summary.rows:
                if not self._may_replace:
                    self._check_no_output()
                # In this order, no kill leaves old results under the new fingerprint.
                self._journal_path.unlink(missing_ok=True)
                self._output.unlink(missing_ok=True)
                self._record.truncate(0)
                self._add_to_record(fingerprint.to_record())
            self._journal = self._open_files.enter_context(self._journal_path.open("ab", 0))
            self._journal.truncate(self._whole_bytes)

    def append(self, results: list[dict[str, Any]]) -> None:
        """Each result has an `answer`, or an `error` and a `code`. This gives it its `row`."""
        lines = []
        for row, result in enumerate(results, self.summary.rows):
            lines.append(_line_of(row, result))
            if "error" in result:
                self.summary.add_failure(row, result["error"], result["code"])
        with self._naming_output():
            _write_all(self._journal, b"".join(lines))
        self.summary.rows += len(results)
        if time.monotonic() - self._synced_at > _SYNC_SECONDS:
            self.sync()

    def sync(self) -> None:
        with self._naming_output():
            os.fsync(self._journal.fileno())
        self._synced_at = time.monotonic()

    def results(self) -> Iterator[tuple[dict[str, Any], int]]:
        with self._journal_path.open("rb") as file:
            for line in file:
                yield json.loads(line), len(line)

    def finish_table(self, write: Callable[[IO[bytes]], None]) -> None:
        try:
            with self._naming_output():
                with self._draft.open("wb") as file:
                    write(file)
                    file.flush()
                    os.fsync(file.fileno())
                self._check_no_output()
                self._record.seek(0)
                self._record.truncate(len(self._record.readline()))
                ending = {"digest": file_digest(self._draft), "summary": asdict(self.summary)}
                self._add_to_record(ending)
                self._draft.replace(self._output)
        finally:
            with suppress(OSError):
                self._draft.unlink()
        self._journal_path.unlink()

    def _check_no_output(self) -> None:
        if _has_content(self._output):
            raise SetupError(f"{self._name} appeared during the run. Move it away, and run again.")

    def _add_to_record(self, value: object) -> None:
        _write_all(self._record, json.dumps(value).encode() + b"\n")
        os.fsync(self._record.fileno())

    @contextmanager
    def _naming_output(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise SetupError(
                f"Cannot write {self._name}: {error.strerror or error}. "
                "When that is mended, run the same command again to resume."
            ) from None


def _has_content(path: Path) -> bool:
    return path.exists() and path.stat().st_size > 0


def _line_of(row: int, result: dict[str, Any]) -> bytes:
    """An answer that cannot be written becomes its row's error, in `result` too."""
    try:
        return dump_json({"row": row, **result}) + b"\n"
    except RequestError as error:
        del result["answer"]
        result.update(error_document(error))
        return _line_of(row, result)


def _write_all(file: IO[bytes], content: bytes) -> None:
    """An unbuffered write may stop short, as it does just before a disk is full."""
    remaining = memoryview(content)
    while remaining:
        remaining = remaining[file.write(remaining) :]
