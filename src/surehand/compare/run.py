"""`surehand compare` from start to end: find both sides, ask each in turn, and judge."""

from __future__ import annotations

import asyncio
from collections.abc import Sequence
from contextlib import AsyncExitStack
from dataclasses import dataclass, field

import httpx

from surehand.compare.comparison import Comparison, Run, judge
from surehand.compare.endpoints import (
    Endpoint,
    client_for,
    explains,
    route_of,
    serves_a_handler,
    title_of,
)
from surehand.compare.requests import Input, Route, body_of
from surehand.compare.sides import Side, ask
from surehand.compare.sources import Source
from surehand.core.errors import SetupError
from surehand.repository.sources import ModelSource


@dataclass(frozen=True)
class Server:
    """A side that the user gave as a URL."""

    name: str
    url: httpx.URL = field(repr=False)
    key: str = field(repr=False)


@dataclass(frozen=True)
class CompareOptions:
    timeout: float
    model: str | None = None
    content_type: str | None = None


def compare(
    sides: Sequence[Server | Source], samples: Sequence[Input], options: CompareOptions
) -> Comparison:
    """`sides` is OLD and then NEW."""
    return judge(samples, *asyncio.run(_ask_in_turn(sides, samples, options)))


async def _ask_in_turn(
    sides: Sequence[Server | Source], samples: Sequence[Input], options: CompareOptions
) -> list[Run]:
    """Only one side runs at a time, so the two share neither the processors nor the memory."""
    # A side that names no route is asked on the other's, as its callers would after the switch.
    named = [route_of(each.url) if isinstance(each, Server) else None for each in sides]
    if not all(named) and any(isinstance(each, Server) and explains(each.url) for each in sides):
        raise SetupError("To compare explanations, give the full URL of each side's route.")
    routes = [own or other or Route.PREDICTIONS for own, other in zip(named, reversed(named))]
    async with AsyncExitStack() as stack:
        places = [
            await _reach(each, route, options.timeout, stack) if isinstance(each, Server) else each
            for each, route in zip(sides, routes)
        ]
        others = (each.model for each in reversed(places))
        models = [each.choose(options.model, other) for each, other in zip(places, others)]
        has_lists = any(isinstance(sample.value, list) for sample in samples)
        lists_are_items = has_lists and await _are_handlers(models)
        bodies = {
            route: [body_of(each, route, lists_are_items, options.content_type) for each in samples]
            for route in set(routes)
        }
        runs = []
        for place, model, route in zip(places, models, routes):
            if isinstance(model, Side):
                runs.append(Run(model, bodies[route], await ask(model, bodies[route])))
            else:
                assert isinstance(place, Source)
                async with place.running(model, route, options.timeout) as side:
                    runs.append(Run(side, bodies[route], await ask(side, bodies[route])))
    return runs


async def _reach(server: Server, route: Route, timeout: float, stack: AsyncExitStack) -> Endpoint:
    client, url = await stack.enter_async_context(client_for(server.url)), server.url
    return await Endpoint.reach(
        Side(server.name, title_of(url), client, url, route, timeout, server.key)
    )


async def _are_handlers(models: Sequence[Side | ModelSource]) -> bool:
    """Whether one is known to be a surehand `Handler`, and neither is known to be classic."""
    if sources := [each for each in models if isinstance(each, ModelSource)]:
        return not any(each.classic for each in sources)
    return any([await serves_a_handler(each) for each in models if isinstance(each, Side)])
