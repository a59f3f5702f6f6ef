"""Fetching a model from Hugging Face by its id, through the cache that its libraries share."""

from __future__ import annotations

import errno
import glob
import json
import os
import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from surehand.core.errors import SetupError, quote, summarize
from surehand.core.logs import logger
from surehand.models.base import read_json, require
from surehand.models.huggingface.peft_folders import HUB_ID
from surehand.repository import hub_files
from surehand.repository.urls import redacted
from surehand.torchserve_files.writing import locked, write_atomically

_SCHEME = "hf://"
_COMMIT = re.compile("[0-9a-f]{40}")


@dataclass(frozen=True)
class Snapshot:
    """One commit of a repository, in the cache."""

    model_id: str
    commit: str
    folder: Path
    """The cache's folder, where other programs may have put more files."""
    files: list[str]
    """The files that the model needs."""
    only_runtime: str | None = None
    """The runtime, such as GGUF, for which the repository has its only weights."""

    def link_into(self, folder: Path) -> Path:
        folder.mkdir(parents=True)
        for name in self.files:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).symlink_to(self.folder / name)
        return folder

    def missing(self) -> list[str]:
        return [name for name in self.files if not (self.folder / name).is_file()]


def could_be_id(text: str) -> bool:
    """Whether the text may be a Hub id. A mistyped local path must not be sent to the Hub."""
    if text.lower().startswith(_SCHEME):
        return True
    if not re.fullmatch(HUB_ID, text, re.ASCII) or text.lower().endswith((".py", ".mar", ".yaml")):
        return False
    return not Path(text.partition("/")[0]).exists()


def parse_id(text: str, revision: str | None = None) -> tuple[str, str | None]:
    """The id and revision that the text and `--revision` name. KServe writes hf://ID:REVISION."""
    pattern = rf"(?i:{_SCHEME})?(?P<id>{HUB_ID})/?([:@](?!//)(?P<revision>.*))?"
    if not (match := re.fullmatch(pattern, text, re.ASCII)):
        raise SetupError(
            f"{quote(redacted(text))} names no model. Write hf://OWNER/MODEL or "
            "hf://OWNER/MODEL:REVISION, and no more."
        )
    own = match["revision"] or None
    if own and revision is not None and own != revision:
        raise SetupError(f"{quote(text)} names a revision already. Leave out --revision.")
    revision = own or revision
    if revision is not None and not re.fullmatch(r"(?!.*\.\.)\w[\w.+@/-]{0,200}", revision):
        raise SetupError(f"{quote(revision)} is not a revision. Give a branch, a tag or a commit.")
    return match["id"], revision


def download(model_id: str, revision: str | None = None) -> Path:
    """Fetch a model, and return its folder in the cache."""
    return fetch(model_id, revision).folder


def fetch(text: str, revision: str | None = None, file: str | None = None) -> Snapshot:
    """Fetch the files that a model needs, and `file`. If the Hub does not answer, use the cache."""
    model_id, revision = parse_id(text, revision)
    hub = require("huggingface_hub", extra="transformers")
    from huggingface_hub import constants, errors

    cache = _RepositoryCache(Path(constants.HF_HUB_CACHE).expanduser().absolute(), model_id)
    ref = revision or "main"
    try:
        try:
            timeout = constants.HF_HUB_ETAG_TIMEOUT
            info = hub.HfApi().model_info(model_id, revision=ref, timeout=timeout)
        except Exception as error:
            is_gone = isinstance(error, errors.RevisionNotFoundError)
            if is_gone or not (cached := cache.snapshot_at(ref, file)):
                raise
            if not isinstance(error, errors.OfflineModeIsEnabled):
                message = "Using the cached %s, as Hugging Face did not confirm it (%s)."
                logger.warning(message, model_id, type(error).__name__)
            return cached
        names = [each.rfilename for each in info.siblings or []]
        needed = hub_files.needed(names)
        files = [*needed, *hub_files.named(names, file)]
        snapshot = cache.snapshot(info.sha, files, hub_files.only_runtime(names))
        if snapshot.missing():
            if cache.is_read_only() and (cached := cache.snapshot_at(ref, file)):
                logger.warning(
                    "Using the cached %s as it is, since the cache is read-only.", model_id
                )
                return cached
            cache.record_files(info.sha, needed)
            patterns = list(map(glob.escape, snapshot.files))
            hub.snapshot_download(model_id, revision=info.sha, allow_patterns=patterns)
        cache.record_ref(ref, info.sha)
        return snapshot
    except SetupError:
        raise
    except Exception as error:
        raise SetupError(_explain(error, text, model_id, ref)) from None


class _RepositoryCache:
    """A repository's folder in the cache, whose layout huggingface_hub documents."""

    def __init__(self, cache: Path, model_id: str) -> None:
        self._model_id = model_id
        self._folder = cache / "--".join(["models", *model_id.split("/")])

    def snapshot(self, commit: str, files: list[str], runtime: str | None = None) -> Snapshot:
        folder = self._folder / "snapshots" / commit
        return Snapshot(self._model_id, commit, folder, sorted(set(files)), runtime)

    def snapshot_at(self, revision: str, file: str | None) -> Snapshot | None:
        """The cached files of a revision, unless their download was cut short."""
        ref = self._folder / "refs" / revision
        commit = ref.read_text().strip() if ref.is_file() else revision
        folder = self._folder / "snapshots" / commit
        if not (_COMMIT.fullmatch(commit) and folder.is_dir()):
            return None
        present = [str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file()]
        needed = read_json(self._listing(commit)) or hub_files.needed(present)
        snapshot = self.snapshot(commit, [*needed, *hub_files.named(present, file)])
        return snapshot if snapshot.files and not snapshot.missing() else None

    def is_read_only(self) -> bool:
        return not os.access(self._folder, os.W_OK)

    def record_files(self, commit: str, files: list[str]) -> None:
        """Note what is about to be downloaded, so that a part of it never passes for the whole."""
        _write(self._listing(commit), json.dumps(files))

    def record_ref(self, revision: str, commit: str) -> None:
        """Move a branch or tag. Until its files have all come, it names the previous commit."""
        ref = self._folder / "refs" / revision
        with suppress(OSError):  # A read-only cache may hold the whole model.
            if revision != commit and not (ref.is_file() and ref.read_text() == commit):
                _write(ref, commit)

    def _listing(self, commit: str) -> Path:
        return self._folder / "surehand" / f"{commit}.json"


def _write(path: Path, text: str) -> None:
    with locked(path.parent):
        write_atomically(path, text.encode())


def _explain(error: BaseException, text: str, model_id: str, revision: str) -> str:
    from huggingface_hub import constants, errors

    cache = constants.HF_HUB_CACHE
    if isinstance(error, errors.LocalEntryNotFoundError) and error.__cause__:
        error = error.__cause__  # The library reports most failed requests as a miss in its cache.
    status = getattr(getattr(error, "response", None), "status_code", None)
    number = getattr(error, "errno", None)
    # A bare id may be a mistyped path.
    no_path = f"There is no file or folder at {text}. " if text == model_id else ""
    if number in (errno.ENOSPC, errno.EDQUOT) or "No space left" in str(error):
        return (
            f"Cannot download {model_id}: the disk that holds {cache} is full. Free some space, "
            "or point HF_HOME at a larger disk."
        )
    if number in (errno.EACCES, errno.EPERM, errno.EROFS, errno.ENOTDIR, errno.EEXIST):
        return (
            f"Cannot download {model_id} into {cache}: {error.args[1]}. Point HF_HOME at a folder "
            "that you can write in."
        )
    if isinstance(error, errors.GatedRepoError):
        return (
            f"{model_id} is gated. Ask for access on its Hugging Face page, and set HF_TOKEN to a "
            "token of the account that was given access."
        )
    if isinstance(error, errors.RevisionNotFoundError):
        return f"{model_id} has no branch, tag or commit called {quote(revision)}."
    if isinstance(error, errors.RepositoryNotFoundError) or status == 404:
        return (
            f"{no_path}Hugging Face has no model {model_id} that you can read. Check the name or, "
            "if the model is private, set HF_TOKEN to a token that can read it."
        )
    if isinstance(error, errors.HFValidationError):
        return f"{no_path}{model_id} cannot be a Hugging Face id."
    if isinstance(error, errors.OfflineModeIsEnabled):
        return (
            f"{no_path}HF_HUB_OFFLINE is set, and {cache} has no whole copy of {model_id} at "
            f"{revision}. Unset it to download the model."
        )
    cause = redacted(summarize(error)).rstrip(".")
    if status in (401, 403):
        return f"{no_path}Hugging Face refused {model_id} ({cause}). Check HF_TOKEN."
    return (
        f"{no_path}Cannot download {model_id} from {redacted(constants.ENDPOINT)} ({cause}). "
        f"{'Try again later' if status else 'Check the connection'}."
    )
