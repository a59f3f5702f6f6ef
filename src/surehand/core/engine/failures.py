"""How a chunk that has failed is divided, and what the log and the caller are told."""

from __future__ import annotations

from surehand.core.engine.scheduler import JobProgress, QueuedItem
from surehand.core.errors import ModelFailed, OutOfMemory, RequestError
from surehand.core.logs import logger
from surehand.core.schema.scalars import Mismatch

_MAX_LOGGED_FAILURES = 10  # Every item of a large job may fail, each with a traceback.


def halve(chunk: list[QueuedItem], error: RequestError) -> list[list[QueuedItem]]:
    """Return the halves to run again, with the next one last, or none if the cause is found."""
    jobs, middle = list(dict.fromkeys(item.progress for item in chunk)), len(chunk) // 2
    if isinstance(error, OutOfMemory) and len(chunk) > 1:
        logger.warning("Out of memory on %d items. Running smaller chunks.", len(chunk))
        return [chunk[middle:], chunk[:middle]]
    if len(jobs) > 1:
        logger.warning("Halving a chunk of %d requests after %s.", len(jobs), error.code)
        first = set(jobs[: len(jobs) // 2])
        return [
            [item for item in chunk if item.progress not in first],
            [item for item in chunk if item.progress in first],
        ]
    return [chunk[middle:], chunk[:middle]] if len(chunk) > 1 and jobs[0].job.fails_items else []


def for_all_callers(error: RequestError, hook: str) -> RequestError:
    """The text of a handler's own error is meant for one caller, and may quote an input."""
    if isinstance(error, (ModelFailed, OutOfMemory)):
        return error
    shared = ModelFailed(f"{hook} failed on a shared step")
    shared.__cause__ = error
    return shared


def report(
    progress: JobProgress, error: RequestError, index: int | None, error_details: bool
) -> RequestError:
    """Log a failure of the server's own, and return the caller's error, which names the item."""
    job = progress.job
    path = error.__cause__.path if isinstance(error.__cause__, Mismatch) else ""
    where = "" if index is None else f"{job.label(index)}{path}: "
    text = str(error)
    if error.status >= 500:
        progress.failures += 1
        if progress.failures <= _MAX_LOGGED_FAILURES:
            extra = {"fields": {"request_id": job.stats.id} if job.stats.id else {}}
            logger.error("%s%s", where, error, exc_info=error.__cause__, extra=extra)
    # A job with no request id, such as the warm-up, comes from the server's own side.
    if error.public_text and job.stats.id and not error_details:
        text = f"{error.public_text}. The server's log has more, under request {job.stats.id}"
    return error.with_text(where + text, error.public_text and where + error.public_text)
