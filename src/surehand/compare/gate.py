"""`serve --watch --samples`: a new version takes over only if it agrees with the old one."""

from __future__ import annotations

import asyncio
import re
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from surehand.compare import report
from surehand.compare.comparison import Run, judge
from surehand.compare.requests import Route, body_of, read_inputs
from surehand.compare.served import side_of, wait_for_load
from surehand.compare.sides import ask
from surehand.core.errors import SetupError, quote, suggest
from surehand.core.logs import logger
from surehand.repository.scanner import ModelVersion
from surehand.repository.sources import ModelSource
from surehand.server.registry import ServedModel, VersionRefused
from surehand.torchserve_files.manifest import version_order

_LOGGED_DIFFERENCES = 3
_ANY_MODEL = ""


class AgreementCheck:
    """The `check` of a `ModelRegistry`."""

    def __init__(self, samples: Sequence[str], wanted: float) -> None:
        """Each of `samples` is FILE, or NAME=FILE for one model of several."""
        self._wanted = wanted
        self._paths: dict[str, Path] = {}
        for text in samples:
            named = None if Path(text).exists() else re.fullmatch(r"([\w.-]+)=(.+)", text)
            name, path = named.groups() if named else (_ANY_MODEL, text)
            if name in self._paths:
                raise SetupError("Give --samples once, or as NAME=FILE once for each model.")
            self._paths[name] = Path(path).expanduser()
            read_inputs(self._paths[name])  # A bad file should stop the start, not a release.

    def check_names(self, served: Collection[str]) -> None:
        """A mistyped name would let every version through."""
        for name in self._paths.keys() - {_ANY_MODEL, *served}:
            advice = suggest(name, served)
            raise SetupError(
                f"--samples is for {quote(name)}, and no model has that name. {advice}"
            )

    async def __call__(self, old: ServedModel, new: ServedModel) -> None:
        name, marker = new.source.name, _marker_of(new.source)
        if not (path := self._paths.get(name) or self._paths.get(_ANY_MODEL)):
            logger.warning("Not comparing the new version of %s: no --samples is for it.", name)
        elif old.pool.is_broken or not (old.pool.info or old.pool.is_starting):
            # There is nothing to keep, and the new version may be the repair.
            logger.warning("Not comparing the new version of %s: the old one cannot load.", name)
        else:
            try:
                await self._compare(old, new, path)
            except SetupError as error:
                is_marked = marker and marker != _marker_of(old.source) and _create(marker)
                advice = "Undo the change, or a restart will serve it."
                if is_marked:
                    advice = f"To release it anyway, delete {marker} and restart."
                raise VersionRefused(f"{error}\n{advice}") from None
        if marker:
            with suppress(OSError):
                marker.unlink()

    async def _compare(self, old: ServedModel, new: ServedModel, path: Path) -> None:
        name = new.source.name
        try:
            samples = await asyncio.to_thread(read_inputs, path)
        except OSError as error:
            raise SetupError(f"Cannot read {path} to compare it: {error.strerror}.") from None
        are_handlers = not (old.source.classic or new.source.classic)
        bodies = await asyncio.to_thread(
            lambda: [body_of(each, Route.PREDICTIONS, are_handlers, None) for each in samples]
        )
        runs = []
        for role, model in (("OLD", old), ("NEW", new)):
            title = f"{name} {model.source.version}"
            timeout = model.pool.settings.timeout
            await wait_for_load(model, role, timeout)  # It may have been unloaded while idle.
            side = side_of(model, role, title, Route.PREDICTIONS, timeout)
            runs.append(Run(side, bodies, await ask(side, bodies)))
        comparison = await asyncio.to_thread(judge, samples, *runs)
        verdict = report.verdict(comparison, self._wanted)
        if not comparison.agreement.reaches(self._wanted):
            shown = map(report.describe, comparison.differences[:_LOGGED_DIFFERENCES])
            raise SetupError("\n".join([f"It disagrees on {path}. {verdict}", *shown]))
        logger.info("The new version of %s agrees on %s. %s", name, path, verdict)


def without_refused(opened: Mapping[ModelVersion, ModelSource]) -> dict[ModelVersion, ModelSource]:
    """Leave out of the start the versions that an earlier run refused, if others can stand in.

    The watcher then finds them as new, and so they are compared again.
    """
    models: dict[str, dict[ModelVersion, ModelSource]] = {}
    for version, source in opened.items():
        models.setdefault(source.name, {})[version] = source
    kept = {}
    for sources in models.values():
        others = {version: each for version, each in sources.items() if not _was_refused(each)}
        if others and not any(each.is_default for each in others.values()):
            best = max(others, key=lambda version: version_order(version.version))
            others[best] = replace(others[best], is_default=True)
            logger.warning("Starting with %s %s: a later one was refused.", best.name, best.version)
        kept.update(others or sources)
    return kept


def _marker_of(source: ModelSource) -> Path | None:
    """An empty file beside a refused archive, which is how a restarted server knows of it."""
    return Path(f"{source.archive.path}.refused") if source.archive else None


def _was_refused(source: ModelSource) -> bool:
    return bool((marker := _marker_of(source)) and marker.exists())


def _create(marker: Path) -> bool:
    with suppress(OSError):  # The store may be read-only.
        marker.touch()
    return marker.exists()
