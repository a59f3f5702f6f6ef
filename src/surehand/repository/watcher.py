"""`serve --watch`: a new version takes over once it has loaded and warmed up."""

from __future__ import annotations

import asyncio
from collections.abc import Mapping

from surehand.core.errors import SetupError
from surehand.core.logs import logger
from surehand.repository.archive_set import Entry, Stamp
from surehand.repository.model_repository import Lineup
from surehand.repository.sources import Source
from surehand.server.registry import Fleet

# Polling, because network volumes send no events.
_POLL_SECONDS = 0.5


async def watch(lineup: Lineup, started_with: Mapping[Entry, Source], fleet: Fleet) -> None:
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
                    loading[name] = asyncio.ensure_future(_swap(lineup, fleet, name, entry))
    finally:
        for task in loading.values():
            task.cancel()


async def _swap(lineup: Lineup, fleet: Fleet, name: str, entry: Entry) -> None:
    logger.info("Loading %s from %s.", name, entry.source)
    try:
        await fleet.swap_in(await asyncio.to_thread(lineup.open, entry))
    except Exception as error:
        kept = ", so the old one goes on" if name in fleet.pools else ""
        logger.error("The new version of %s did not load%s. %s", name, kept, error)
    else:
        logger.info("Serving the new version of %s.", name)
