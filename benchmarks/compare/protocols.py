"""How a list of items is sent to a server, and how its answers are read."""

from __future__ import annotations

from collections.abc import Callable
from operator import itemgetter
from typing import Any, NamedTuple

from benchmarks.peers.peer_model import QUERY


class Protocol(NamedTuple):
    body: Callable[[list[str]], Any] = lambda items: {"instances": items}
    answers: Callable[[Any], list[Any]] = itemgetter("predictions")
    probe: str = "ready"
    """An item that the model can answer."""


def _in_order(results: list[dict[str, Any]], key: str) -> list[Any]:
    return [each[key] for each in sorted(results, key=itemgetter("index"))]


V1 = Protocol()
V1_WITH_QUERY = Protocol(lambda texts: {"instances": texts, "parameters": {"query": QUERY}})
INFINITY = {
    "embedder": (
        "/embeddings",
        Protocol(
            lambda texts: {"model": "model", "input": texts},
            lambda reply: _in_order(reply["data"], "embedding"),
        ),
    ),
    "reranker": (
        "/rerank",
        Protocol(
            lambda texts: {
                "model": "model",
                "query": QUERY,
                "documents": texts,
                "raw_scores": True,
            },
            lambda reply: _in_order(reply["results"], "relevance_score"),
        ),
    ),
}
"""The route and the protocol for each task."""
