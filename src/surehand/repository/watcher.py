"""`serve --watch`: a new version takes over once it has loaded and warmed up."""

from __future__ import annotations

import asyncio
from collections.abc import Mapping

from surehand.core.errors import SetupError
from surehand.core.logs import logger
from surehand.repository.archive_set import ModelVersion, Stamp
from surehand.repository.model_repository import ModelRepository
from surehand.repository.sources import ModelSource
from surehand.server.registry import ModelRegistry

# Polling, because network volumes send no events.
_POLL_SECONDS = 0.5


async def watch(
    lineup: ModelRepository,
    started_with: Mapping[ModelVersion, ModelSource],
    registry: ModelRegistry,
) -> None:
    tried = {source.key: entry for entry, source in started_with.items()}
    loading: dict[str, asyncio.Task[None]] = {}
    previous: Stamp | None = None
    handled: Stamp | None = None
    try:
        while True:
            await asyncio.sleep(_POLL_SECONDS)
            try:
                stamp = await asyncio.to_thread(lineup.stamp)
            except OSError:  # A volume has gone for the moment, and what has loaded goes on.
                continue
            is_still_changing, previous = stamp != previous, stamp
            if is_still_changing or stamp == handled:
                continue
            handled = stamp
            try:
                entries = await asyncio.to_thread(lineup.entries)
            except (SetupError, OSError) as error:
                logger.error("What has loaded goes on as it is. %s", error)
                continue
            for name, entry in entries.items():
                if entry != tried.get(name):
                    tried[name] = entry
                    if name in loading:
                        loading[name].cancel()
                    loading[name] = asyncio.ensure_future(_swap(lineup, registry, name, entry))
    finally:
        for task in loading.values():
            task.cancel()


async def _swap(
    lineup: ModelRepository, registry: ModelRegistry, name: str, entry: ModelVersion
) -> None:
    logger.info("Loading %s from %s.", name, entry.source)
    try:
        await registry.swap_in(await asyncio.to_thread(lineup.open, entry))
    except Exception as error:
        kept = ", so the old one goes on" if name in registry.pools else ""
        logger.error("The new version of %s did not load%s. %s", name, kept, error)
    else:
        logger.info("Serving the new version of %s.", name)
