"""A side that is a SOURCE: choosing its model, and running that for as long as it is asked."""

from __future__ import annotations

import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from pathlib import Path

from surehand.compare.requests import Route
from surehand.compare.served import side_of, wait_for_load
from surehand.compare.sides import Side
from surehand.core.errors import SetupError
from surehand.core.logs import logger
from surehand.repository.model_repository import ModelRepository, RepositoryOptions
from surehand.repository.sources import ModelSource
from surehand.repository.urls import redacted
from surehand.server.dialects import list_names
from surehand.server.registry import ModelRegistry


@dataclass(frozen=True)
class Source:
    name: str
    title: str
    models: list[ModelSource]

    @classmethod
    def open(cls, name: str, options: RepositoryOptions, scratch: Path) -> Source:
        try:
            models = list(ModelRepository(options, scratch).open_all().values())
        except SetupError as error:
            raise SetupError(f"{name}: {error}") from None
        return cls(name, redacted(options.source), models)

    @property
    def model(self) -> str | None:
        names = {each.name for each in self.models}
        return names.pop() if len(names) == 1 else None

    def choose(self, wanted: str | None, others: str | None) -> ModelSource:
        """A store's model is the one that `--model` or the other side names."""
        name, _, version = (wanted or self.model or others or "").partition("/")
        if len(self.models) == 1 and not version:
            return self.models[0]
        for each in self.models:
            if each.name == name and (each.version == version if version else each.is_default):
                return each
        raise SetupError(
            f"{self.name} ({self.title}) holds {list_names([each.key for each in self.models])}. "
            "Choose one with --model, or give its archive."
        )

    @asynccontextmanager
    async def running(
        self, source: ModelSource, route: Route, timeout: float
    ) -> AsyncIterator[Side]:
        logger.info("Loading %s (%s).", self.name, self.title)
        registry = ModelRegistry()
        try:
            # The store's other models load only if the handler calls them.
            for each in sorted(self.models, key=lambda each: not each.is_default):
                registry.add(each)
            model = registry.models[source.key]
            info = await wait_for_load(model, self.name, source.config.settings.timeout)
            if info.fallback:  # Its agreement would be taken for that of the settings it was given.
                raise SetupError(f"{self.name} cannot run as it is set to. {info.fallback}")
            logger.addFilter(_is_not_about_a_request)
            title = f"{self.title}, {source.key}" if len(self.models) > 1 else self.title
            yield side_of(model, self.name, title, route, timeout)
        finally:
            logger.removeFilter(_is_not_about_a_request)
            registry.abort_requests()
            await registry.stop()


def _is_not_about_a_request(record: logging.LogRecord) -> bool:
    """The report has the errors, so a line for each would only bury it."""
    return "request_id" not in getattr(record, "fields", ())
