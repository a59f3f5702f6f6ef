"""Handlers of one's own on the routes for embeddings, reranking and transcriptions."""

import pytest
from check.samples import archive

from support.servers import serve

HANDLERS = {
    "letters": """
@surehand.serves("embeddings")
class Letters(surehand.Handler):
    def predict(self, texts: list[str]):
        return [[text.count("a"), text.count("b")] for text in texts]
""",
    "overlap": """
@surehand.serves("rerank")
class Overlap(surehand.Handler):
    def predict(self, pairs: list[tuple[str, str]]):
        return [len(set(query.split()) & set(text.split())) for query, text in pairs]
""",
    "reader": """
@surehand.serves("transcriptions")
class Reader(surehand.StreamHandler):
    def stream(self, sound: bytes, prompt: str = ""):
        yield from (prompt, sound.decode())
        yield surehand.Done(usage=surehand.Usage(audio_seconds=1.5))
""",
}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    store = tmp_path_factory.mktemp("store")
    for name, code in HANDLERS.items():
        archive(store / name, handler="import surehand\n" + code)
    with serve(store) as server:
        server.wait_for(lambda: server.log.count("Serving ") == len(HANDLERS), "every model")
        yield server


def test_embeddings(server):
    data = server.post("/v1/embeddings", json={"input": ["aaabbbb", "c"]}).json()["data"]
    assert [each["embedding"] for each in data] == [pytest.approx([0.6, 0.8]), [0, 0]]
    assert server.post("/embed", json={"inputs": "aab", "normalize": False}).json() == [[2, 1]]
    counted = {"model": "letters", "code": "ok"}
    server.wait_for(lambda: server.metric("requests_total", **counted) == 2, "the metrics")


def test_rerank(server):
    asked = {"query": "a funny film", "documents": ["a book", "a film", "no"], "top_n": 2}
    assert server.post("/v2/rerank", json=asked).json()["results"] == [
        {"index": 1, "relevance_score": 2},
        {"index": 0, "relevance_score": 1},
    ]


@pytest.mark.parametrize("prefix", ["", "/openai"])
def test_transcriptions(server, prefix):
    form = {"files": {"file": b"there"}, "data": {"prompt": "Hello "}}
    assert server.post(f"{prefix}/v1/audio/transcriptions", **form).json() == {
        "text": "Hello there",
        "usage": {"type": "duration", "seconds": 1.5},
    }
