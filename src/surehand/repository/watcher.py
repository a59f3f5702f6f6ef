"""`serve --watch`: a new version takes over once it has loaded and warmed up."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable, Mapping

from surehand.core.errors import SetupError
from surehand.core.logs import logger
from surehand.repository.model_repository import ModelRepository
from surehand.repository.scanner import Fingerprint, ModelVersion
from surehand.repository.sources import ModelSource

# The files are polled, because network volumes send no change events.
_POLL_SECONDS = 0.5


async def watch(
    repository: ModelRepository,
    started_with: Mapping[ModelVersion, ModelSource],
    swap_in: Callable[[ModelSource], Awaitable[None]],
    is_served: Callable[[str], bool],
) -> None:
    """Run until cancelled. `swap_in` loads a version and serves it, or raises and keeps the old."""

    def report_failure(key: str, error: Exception) -> None:
        kept = ", so the old one goes on" if is_served(key) else ""
        logger.error("The new version of %s did not load%s. %s", key, kept, error)

    async def load(source: ModelSource) -> None:
        try:
            await swap_in(source)
        except Exception as error:
            report_failure(source.key, error)
        else:
            logger.info("Serving the new version of %s.", source.key)

    tried = {source.key: version for version, source in started_with.items()}
    loading: dict[str, asyncio.Task[None]] = {}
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
                versions = await asyncio.to_thread(repository.versions)
            except (SetupError, OSError) as error:
                logger.error("What has loaded goes on as it is. %s", error)
                continue
            for key, version in versions.items():
                if version == tried.get(key):
                    continue
                tried[key] = version
                if key in loading:
                    loading[key].cancel()
                logger.info("Loading %s from %s.", key, version.source)
                try:
                    # This is outside the task, because cancelling it would lose the new folder.
                    source = await asyncio.to_thread(repository.open, version)
                except Exception as error:
                    report_failure(key, error)
                else:
                    loading[key] = asyncio.ensure_future(load(source))
    finally:
        for task in loading.values():
            task.cancel()
