"""`serve --watch --samples`: a new version takes over only if it agrees with the old one."""

from __future__ import annotations

import asyncio
import re
from collections.abc import Sequence
from pathlib import Path

from surehand.compare import report
from surehand.compare.comparison import Run, judge
from surehand.compare.requests import Route, body_of, read_inputs
from surehand.compare.served import side_of
from surehand.compare.sides import ask
from surehand.core.errors import SetupError
from surehand.core.logs import logger
from surehand.server.registry import ServedModel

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

    async def __call__(self, old: ServedModel, new: ServedModel) -> None:
        name = new.source.name
        if not (path := self._paths.get(name) or self._paths.get(_ANY_MODEL)):
            logger.warning("Not comparing the new version of %s: no --samples is for it.", name)
            return
        if not old.pool.info or old.pool.is_broken:  # The new version may be the repair.
            logger.warning("Not comparing the new version of %s: the old one cannot load.", name)
            return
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
            side = side_of(model, role, title, Route.PREDICTIONS, model.pool.settings.timeout)
            runs.append(Run(side, bodies, await ask(side, bodies)))
        comparison = await asyncio.to_thread(judge, samples, *runs)
        verdict = report.verdict(comparison, self._wanted)
        if not comparison.agreement.reaches(self._wanted):
            shown = map(report.describe, comparison.differences[:_LOGGED_DIFFERENCES])
            raise SetupError("\n".join([f"It disagrees on {path}. {verdict}", *shown]))
        logger.info("The new version of %s agrees on %s. %s", name, path, verdict)
