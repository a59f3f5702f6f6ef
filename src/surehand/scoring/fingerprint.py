"""What decides a run's answers, so that a run resumes only onto the same job."""

from __future__ import annotations

import hashlib
import itertools
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from surehand.core.model_config import CONFIG_NAMES
from surehand.repository.dependencies import dependencies_of
from surehand.repository.sources import ModelSource
from surehand.scoring.inputs import MEDIA_SUFFIXES
from surehand.scoring.rows import file_digest

_WEIGHT_SUFFIXES = (
    *(".bin", ".cbm", ".ckpt", ".gguf", ".h5", ".joblib", ".keras", ".npy", ".npz", ".onnx"),
    *(".pickle", ".pkl", ".pt", ".pt2", ".pth", ".safetensors", ".skops", ".ubj"),
)
_DATA_SUFFIXES = MEDIA_SUFFIXES | {".csv", ".jsonl", ".ndjson", ".parquet", ".tsv", ".xlsx"}
_NEVER_THE_MODEL = re.compile(r"\..*|__pycache__|README.*|.*\.(log|out|err|ipynb|sh|pid)(\.\d+)?")
_MAX_OTHER_BYTES = 50_000_000
_SETTINGS_THAT_CHANGE_ANSWERS = ("runtime", "precision", "close_calls")


@dataclass(frozen=True)
class Fingerprint:
    """It holds only digests, since an option or a parameter may be a secret."""

    parts: dict[str, str]
    """By what an error calls each."""
    files: dict[str, str]
    """The handler's code and the model's files."""
    other_files: dict[str, str]
    """The rest of a folder that the model shares with the user's work. These may come and go."""
    paths: dict[str, Path] = field(default_factory=dict)
    """Where those other files are."""

    def to_record(self) -> dict[str, dict[str, str]]:
        """A file that has changed since the run began is one that it writes, such as a log."""
        others = {
            name: digest
            for name, digest in self.other_files.items()
            if digest == _quick_digest(self.paths[name])
        }
        return {"parts": self.parts, "files": self.files, "other_files": others}

    def difference_from(self, earlier: Fingerprint) -> str | None:
        """Name the first thing that has changed."""
        for name, digest in self.parts.items():
            if earlier.parts.get(name) != digest:
                return name
        now, before = self.other_files | self.files, earlier.other_files | earlier.files
        for name in sorted({*self.files, *earlier.files, *(now.keys() & before.keys())}):
            if now.get(name) != before.get(name):
                return f"the {name}"
        return None


def fingerprint_of(
    model: ModelSource,
    input_digest: str,
    columns: Sequence[object],
    parameters: Mapping[str, str],
    own_paths: Sequence[Path],
) -> Fingerprint:
    """`own_paths` are the run's input and output, which may be inside the model's folder."""
    settings = model.config.settings
    parts = {
        "the input": input_digest,
        "the choice of columns": columns,
        "the list of parameters": parameters,
        "the model": [model.handler.class_name, dict(model.hub_commits)],
        "an option of the handler": model.config.options,
        "the runtime or precision": [
            getattr(settings, name) for name in _SETTINGS_THAT_CHANGE_ANSWERS
        ],
    }
    skipped = {path.resolve() for path in own_paths}
    home, folder = model.handler.path.parent, model.model_dir
    needed = dependencies_of(model.handler.path, folder)
    code = {f"handler's file {path.relative_to(home)}": path for path in needed.code}
    named = {path for each in needed.local - needed.code for path in _files_at(each, skipped)}
    others = {f"model's file {path.relative_to(home)}": path for path in named - needed.code}
    if folder == home and not model.archive:
        beside = set(_files_beside_handler(home, skipped))
        others |= {f"model's file {path.relative_to(home)}": path for path in beside}
        files = {name: path for name, path in others.items() if path.suffix in _WEIGHT_SUFFIXES}
    else:
        paths = _files_at(folder, skipped)
        files = {f"model folder's file {path.relative_to(folder)}": path for path in paths}
    others = {name: path for name, path in others.items() if name not in files}
    return Fingerprint(
        {name: _digest(part) for name, part in parts.items()},
        {name: file_digest(path) for name, path in (code | files).items()},
        {name: _quick_digest(path) for name, path in others.items()},
        others,
    )


def _quick_digest(path: Path) -> str:
    """The file may have nothing to do with the model, so it must not delay or stop the run."""
    try:
        status = path.stat()
        is_large = status.st_size > _MAX_OTHER_BYTES
        # Copying a file in can keep its mtime, but never its ctime.
        return f"{status.st_size} {status.st_ctime_ns}" if is_large else file_digest(path)
    except OSError:
        return "unreadable"


def _digest(value: object) -> str:
    def ordered(value: object) -> object:
        if isinstance(value, Mapping):  # YAML's keys may be of types that do not sort together.
            return sorted((repr(key), ordered(each)) for key, each in value.items())
        return sorted(map(repr, value)) if isinstance(value, set) else value

    return hashlib.sha256(json.dumps(ordered(value), default=repr).encode()).hexdigest()


def _files_at(path: Path, skipped: set[Path], above: tuple[Path, ...] = ()) -> Iterator[Path]:
    real = path.resolve()
    if real in skipped or real in above or _is_an_output(path):
        return
    if path.is_dir():
        for child in path.iterdir():
            if not _NEVER_THE_MODEL.fullmatch(child.name):
                yield from _files_at(child, skipped, (*above, real))
    elif path.is_file() and path.name not in CONFIG_NAMES:
        yield path


def _files_beside_handler(home: Path, skipped: set[Path]) -> Iterator[Path]:
    """That folder may be anyone's working folder, so data and most subfolders are left out."""
    for path in home.iterdir():
        if _NEVER_THE_MODEL.fullmatch(path.name) or path.suffix.lower() in {".py", *_DATA_SUFFIXES}:
            continue
        inside = itertools.chain(path.glob("*"), path.glob("*/*"))  # As in runs/best/model.pt.
        if not path.is_dir() or any(each.suffix in _WEIGHT_SUFFIXES for each in inside):
            yield from _files_at(path, skipped)


def _is_an_output(path: Path) -> bool:
    return record_path(path).exists()


def record_path(output: Path) -> Path:
    """The hidden file that says which job an output belongs to."""
    return output.parent / f".{output.name}.surehand"
