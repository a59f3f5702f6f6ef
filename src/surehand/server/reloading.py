"""Bringing one model in the registry into line with its files, for `--watch` and KServe's load."""

from __future__ import annotations

import asyncio
import shutil
from collections.abc import Sequence

from surehand.core.logs import logger
from surehand.repository.model_repository import ModelRepository
from surehand.repository.scanner import ModelVersion
from surehand.repository.sources import ModelSource
from surehand.server.registry import ModelRegistry, ServedModel


async def reload(
    registry: ModelRegistry, repository: ModelRepository, versions: Sequence[ModelVersion]
) -> None:
    """`versions` are all that the files hold of one model.

    If the default among them cannot take over, this raises, and the old default goes on.
    """
    name = versions[0].name
    try:
        for version in versions:
            if version.is_default:
                await _make_default(registry, repository, version)
    except Exception:
        await _update_others(registry, repository, name, versions)
        raise
    await _update_others(registry, repository, name, versions)


async def reload_and_log(
    registry: ModelRegistry, repository: ModelRepository, versions: Sequence[ModelVersion]
) -> None:
    name = versions[0].name
    try:
        await reload(registry, repository, versions)
    except Exception as error:
        kept = ", so the old one goes on" if registry.find(name) else ""
        logger.error("The new version of %s did not load%s. %s", name, kept, error)


async def _make_default(
    registry: ModelRegistry, repository: ModelRepository, version: ModelVersion
) -> None:
    old, known = registry.find(version.name), _unchanged(registry, version)
    if known and known is old:
        return
    logger.info("Loading %s from %s.", version.name, version.source)
    if known:
        await registry.set_default(known, is_checked=True)
    else:
        await registry.swap_in(await _open(repository, version))
    logger.info("Serving the new version of %s.", version.name)
    if old and registry.has(old):
        old.pool.unload()


async def _update_others(
    registry: ModelRegistry,
    repository: ModelRepository,
    name: str,
    versions: Sequence[ModelVersion],
) -> None:
    """Whichever version is the default now is left alone, so that the model keeps answering."""
    wanted = {version.version for version in versions}
    for model in registry.versions(name):
        is_gone = model.source.fingerprint is not None and model.source.version not in wanted
        if is_gone and not model.is_default:
            registry.remove(model)
    for version in versions:
        known = registry.find(name, version.version)
        if version.is_default or _unchanged(registry, version) or (known and known.is_default):
            continue
        registry.add(await _open(repository, version))


def _unchanged(registry: ModelRegistry, version: ModelVersion) -> ServedModel | None:
    model = registry.find(version.name, version.version)
    return model if model and model.source.fingerprint == version.contents else None


async def _open(repository: ModelRepository, version: ModelVersion) -> ModelSource:
    """A thread cannot be cancelled, so its folder is removed once it has been made."""

    def discard(opened: asyncio.Future[ModelSource]) -> None:
        if not opened.cancelled() and not opened.exception():
            shutil.rmtree(opened.result().scratch, ignore_errors=True)

    opening = asyncio.ensure_future(asyncio.to_thread(repository.open, version))
    try:
        return await asyncio.shield(opening)
    except asyncio.CancelledError:
        opening.add_done_callback(discard)
        raise
