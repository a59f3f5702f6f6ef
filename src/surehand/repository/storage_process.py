"""The program that `storage` runs. It downloads $DOWNLOAD_URL, or prints why it could not."""

from __future__ import annotations

import os
import sys
from urllib.parse import urlsplit

_NOTHING_FOUND = "No model found"
_CREDENTIALS = {
    "s3": "Check AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY.",
    "gs": "Check GOOGLE_APPLICATION_CREDENTIALS.",
}


def download(url: str, folder: str) -> None:
    from kserve_storage import Storage

    parts = urlsplit(url)
    if parts.scheme == "s3" and not url.endswith("/"):
        # kserve-storage takes every key with the prefix, so for v1 it would also take v10/.
        try:
            Storage.download(f"{url}/", folder)
        except RuntimeError as error:
            if _NOTHING_FOUND not in str(error):
                raise
            Storage.download(url, folder, ignore_patterns=["*"])  # It still takes an exact match.
    elif parts.scheme == "https" and ".git" in url and not parts.path.endswith(".git"):
        # `download` would take a host such as raw.githubusercontent.com for a Git repository.
        Storage._download_from_uri(url, folder)
    else:
        Storage.download(url, folder)


def explain(error: BaseException, scheme: str) -> str:
    """kserve-storage guesses the cause from words in an error, so prefer the error itself."""
    cause = error.__cause__ or error
    text = str(cause)[:2000].rstrip(".")
    if "No space left" in text or "quota exceeded" in text:
        return "the disk is full. Point TMPDIR at a larger disk, or free some space."
    if _NOTHING_FOUND in text:
        return "the bucket has no file or folder at that path."
    if "(404) when calling the HeadBucket" in text:
        return "there is no such bucket."
    if type(cause).__name__ == "NotFound":
        return "there is no such bucket, or it has no file or folder at that path."
    if type(cause).__name__ == "NoCredentialsError":
        return str(error)
    if type(cause).__name__ in ("Forbidden", "Unauthorized") or "(403)" in text:
        return f"access was denied ({text}). {_CREDENTIALS.get(scheme, '')}"
    if "No filename" in text:
        return "a web server cannot list a folder. Give the URL of a .mar, .tar.gz or .zip file."
    if "'Content-Type'" in text:
        wanted = text.rpartition("'Content-Type': ")[2]
        return f"the server must send it with the Content-Type {wanted}."
    return f"{text}." if type(cause) is RuntimeError else f"{type(cause).__name__}: {text}."


if __name__ == "__main__":
    del sys.path[0]  # The modules beside this file must not hide installed ones.
    source = os.environ["DOWNLOAD_URL"]
    try:
        download(source, sys.argv[1])
    except Exception as failure:
        print(explain(failure, urlsplit(source).scheme))
        sys.exit(1)
