"""Bringing one model in the registry into line with its files, for `--watch` and KServe's load."""

from __future__ import annotations

import asyncio
import shutil
from collections.abc import Sequence

from surehand.core.errors import SetupError
from surehand.core.logs import logger
from surehand.repository.model_repository import ModelRepository
from surehand.repository.scanner import ModelVersion
from surehand.repository.sources import ModelSource
from surehand.server.registry import ModelRegistry, ServedModel, VersionRefused
from surehand.torchserve_files.manifest import version_order


async def reload(
    registry: ModelRegistry, repository: ModelRepository, versions: Sequence[ModelVersion]
) -> None:
    """`versions` are all that the files hold of one model.

    If the default among them cannot take over, this tries the next best, and then raises.
    """
    name = versions[0].name
    failure = None
    for version in _candidates(registry.find(name), versions):
        try:
            await _make_default(registry, repository, version)
            break
        except SetupError as error:
            failure = failure or error
    if registry.find(name):
        await _update_others(registry, repository, name, versions)
    if failure:
        raise failure


async def reload_and_log(
    registry: ModelRegistry, repository: ModelRepository, versions: Sequence[ModelVersion]
) -> None:
    name = versions[0].name
    old = registry.find(name)
    try:
        await reload(registry, repository, versions)
    except Exception as error:
        outcome = "was refused" if isinstance(error, VersionRefused) else "did not load"
        now = registry.find(name)
        kept = f", so {'the old one' if now is old else 'another'} goes on" if now else ""
        logger.error("The new version of %s %s%s. %s", name, outcome, kept, error)


def _candidates(now: ServedModel | None, versions: Sequence[ModelVersion]) -> list[ModelVersion]:
    """The default, and then the highest first, down to the one that is the default now."""
    ranked = sorted(versions, key=lambda each: (each.is_default, version_order(each.version)))[::-1]
    if not (now and ranked[0].is_default) or ranked[0].is_listed:  # A config names the default.
        return [each for each in ranked if each.is_default]
    found = [each.version for each in ranked]
    if now.source.version in found:
        return ranked[: found.index(now.source.version) + 1]
    return ranked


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
    if old and registry.has(old) and not old.is_default:
        old.pool.unload_when_idle()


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
        try:
            source = await _open(repository, version)
            if version.is_listed or (known and known.pool.is_loaded):
                await registry.replace(source)
            else:
                registry.add(source)
        except SetupError as error:
            key, kept = f"{name}/{version.version}", ", so the old one goes on" if known else ""
            logger.error("The new version of %s did not load%s. %s", key, kept, error)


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
