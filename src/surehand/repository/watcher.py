"""`serve --watch`: noticing that a model's files have changed."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable, Iterable

from surehand.core.errors import SetupError
from surehand.core.logs import logger
from surehand.repository.model_repository import ModelRepository
from surehand.repository.scanner import Fingerprint, ModelVersion

# The files are polled, because network volumes send no change events.
_POLL_SECONDS = 0.5


async def watch(
    repository: ModelRepository,
    started_with: Iterable[ModelVersion],
    on_change: Callable[[list[ModelVersion]], Awaitable[None]],
) -> None:
    """Run until cancelled. `on_change` gets all the versions of a model of which one has changed.

    A later change to the same model cancels it.
    """
    seen = _by_name(started_with)
    running: dict[str, asyncio.Future[None]] = {}
    previous: Fingerprint | None = None
    handled: Fingerprint | None = None
    try:
        while True:
            await asyncio.sleep(_POLL_SECONDS)
            try:
                fingerprint = await asyncio.to_thread(repository.fingerprint)
            except OSError:  # A volume is briefly unavailable. Loaded models keep running.
                continue
            is_still_changing, previous = fingerprint != previous, fingerprint
            if is_still_changing or fingerprint == handled:
                continue
            handled = fingerprint
            try:
                found = await asyncio.to_thread(repository.versions)
            except (SetupError, OSError) as error:
                logger.error("What has loaded goes on as it is. %s", error)
                continue
            for name, versions in _by_name(found.values()).items():
                if versions != seen.get(name):
                    seen[name] = versions
                    if name in running:
                        running[name].cancel()
                    running[name] = asyncio.ensure_future(on_change(versions))
    finally:
        for task in running.values():
            task.cancel()


def _by_name(versions: Iterable[ModelVersion]) -> dict[str, list[ModelVersion]]:
    models: dict[str, list[ModelVersion]] = {}
    for version in versions:
        models.setdefault(version.name, []).append(version)
    return models
