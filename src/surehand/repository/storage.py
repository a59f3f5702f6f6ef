"""Downloading a SOURCE from S3, Google Cloud Storage or a web server, with kserve-storage."""

from __future__ import annotations

import os
import re
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from urllib.parse import SplitResult, unquote, urlsplit

from surehand.core.devices.processes import kill_group, kill_on_stdin_close
from surehand.core.errors import SetupError, quote, shorten
from surehand.core.logs import logger
from surehand.models.base import check_installed
from surehand.repository.urls import redacted
from surehand.torchserve_files.store import is_archive

_SCHEMES = ("s3", "gs", "https", "http")
_HUB_HOSTS = ("huggingface.co", "www.huggingface.co", "hf.co")
_UNPACKED_ENDING = re.compile(r"\.(zip|tar|tgz|tar\.\w+)$")
_PROGRESS_SECONDS = 5.0


def is_url(text: str) -> bool:
    """Whether the text is a URL, other than a Hub id that is written as one."""
    return bool(re.match(r"(?i)(?!hf://)[a-z][a-z0-9+]*://", text))


def local_path(text: str, scratch: Path) -> str:
    """Download a URL into `scratch`, and return its path there. Return other text as it is."""
    if not is_url(text):
        return text
    url = _parse(text)
    check_installed("kserve_storage", "storage")
    shown = redacted(url.geturl())
    home = Path(tempfile.mkdtemp(dir=scratch))
    logger.info("Downloading %s.", shown)
    _download(url, shown, home / "download")
    logger.info("Downloaded %s (%s) into %s.", shown, _size_of(home), home)
    return str(_named(home / "download", url, home / "source"))


def _parse(text: str) -> SplitResult:
    try:
        url = urlsplit(text.strip())
        host, _ = url.hostname, url.port
    except ValueError:
        # The text is not shown, since there is no telling which part of it is a password.
        raise SetupError(
            "The URL's host or port is not valid. If it has a password, percent-encode that."
        ) from None
    if url.scheme not in _SCHEMES:
        raise SetupError(
            f"surehand cannot download from {quote(url.scheme + '://')}. Give a path, or a URL "
            "that starts with hf://, s3://, gs:// or https://."
        )
    is_web = url.scheme.startswith("http")
    if not is_web and ("@" in url.netloc or url.query or url.fragment):
        raise SetupError(
            f"Write {url.scheme}://BUCKET/PATH, and no more. Credentials go in the environment."
        )
    if host in _HUB_HOSTS and is_web:
        # As a download, it would be trusted to run code.
        raise SetupError("For a model on Hugging Face, give its id, as in hf://OWNER/MODEL.")
    if not host or (is_web and not url.path.strip("/")):
        form = "HOST/FILE" if is_web else "BUCKET/PATH"
        raise SetupError(f"The URL is incomplete. Write {url.scheme}://{form}.")
    return url._replace(fragment="")


def _download(url: SplitResult, shown: str, folder: Path) -> None:
    """Run kserve-storage in a process of its own, since it forks and sets variables."""
    folder.mkdir()
    program = [sys.executable, str(Path(__file__).with_name("storage_process.py")), str(folder)]
    # Unlike its arguments, a process's environment is hidden from other users.
    environment = {**os.environ, "DOWNLOAD_URL": url.geturl(), "TMPDIR": str(folder.parent)}
    with subprocess.Popen(
        kill_on_stdin_close(program),
        env=environment,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,  # The libraries log whole URLs.
        start_new_session=True,
    ) as process:
        try:
            _wait_with_progress(process, shown, folder)
        finally:
            kill_group(process.pid)
        assert process.stdout
        cause = process.stdout.read().decode(errors="replace")
    if process.returncode:
        cause = cause.replace(url.geturl(), shown) or f"exit code {process.returncode}"
        raise SetupError(
            f"Cannot download {shown}: {shorten(' '.join(redacted(cause).split()), 600)}"
        )


def _wait_with_progress(process: subprocess.Popen[bytes], shown: str, folder: Path) -> None:
    started = time.monotonic()
    while True:
        with suppress(subprocess.TimeoutExpired):
            process.wait(max(_PROGRESS_SECONDS, (time.monotonic() - started) / 10))
            return
        logger.info("Still downloading %s (%s so far).", shown, _size_of(folder))


def _size_of(folder: Path) -> str:
    size = 0
    for path in folder.rglob("*"):
        with suppress(OSError):  # A finished file is renamed.
            size += path.stat().st_size if path.is_file() else 0
    return f"{size / 1e6:,.1f} MB"


def _named(folder: Path, url: SplitResult, parent: Path) -> Path:
    """Give the download the URL's last name, after which the model is named."""
    last = url.path.rstrip("/").rpartition("/")[2]
    name = Path(unquote(last)).name.lstrip(".") or str(url.hostname)
    entries = [path for path in folder.glob("[!.]*") if path.name != "__MACOSX"]
    only = entries[0] if len(entries) == 1 else None
    if _UNPACKED_ENDING.search(name):
        name = _UNPACKED_ENDING.sub("", name)
        folder = only if only and only.is_dir() and not is_archive(folder) else folder
    elif only and only.name == last and only.is_file():
        if is_archive(only) or only.suffix == ".py":
            return only
        name = Path(name).stem  # A model in one file, such as news.onnx, is served from a folder.
    parent.mkdir()
    return folder.rename(parent / name)
