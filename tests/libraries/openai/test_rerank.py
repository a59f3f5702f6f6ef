"""Cohere's clients, and requests as Jina's and TEI's send them, get the cross-encoder's ranking."""

import cohere
import pytest
import torch
from sentence_transformers import CrossEncoder

from support.huggingface_models import POSITIONS, TEXTS

QUERY = "who sang in london?"
DOCUMENTS = [*TEXTS, "the film was long " * POSITIONS]


@pytest.fixture(scope="module")
def cross_encoder(folders):
    return CrossEncoder(str(folders["reranker"]), device="cpu")


@pytest.fixture(scope="module")
def tokens(cross_encoder):
    return cross_encoder.preprocess([(QUERY, each) for each in DOCUMENTS])["attention_mask"].sum()


def ranking(cross_encoder, activation=torch.nn.Sigmoid):
    ranks = cross_encoder.rank(QUERY, DOCUMENTS, activation_fn=activation())
    return [(each["corpus_id"], pytest.approx(each["score"], abs=1e-4)) for each in ranks]


def test_coheres_second_client(server, cross_encoder, tokens):
    client = cohere.ClientV2(server.key, base_url=server.url)
    reply = client.rerank(
        model="rerank-v3.5", query=QUERY, documents=DOCUMENTS, top_n=3, max_tokens_per_doc=4000
    )
    ranks = [(each.index, each.relevance_score) for each in reply.results]
    assert ranks == ranking(cross_encoder)[:3]
    assert reply.meta.tokens.input_tokens == tokens


def test_coheres_first_client_gets_its_objects_back(server, cross_encoder):
    client = cohere.Client(server.key, base_url=server.url)
    documents = [{"text": text, "id": str(index)} for index, text in enumerate(DOCUMENTS)]
    results = client.rerank(query=QUERY, documents=documents, return_documents=True).results
    assert [(each.index, each.relevance_score) for each in results] == ranking(cross_encoder)
    assert all(each.document.dict() == documents[each.index] for each in results)
    bare = client.rerank(query=QUERY, documents=DOCUMENTS, return_documents=False).results
    assert [(each.index, each.document) for each in bare] == [
        (each.index, None) for each in results
    ]


def test_coheres_client_raises_its_own_errors(server):
    asked = {"model": "reranker", "query": QUERY, "documents": DOCUMENTS}
    with pytest.raises(cohere.BadRequestError) as caught:
        cohere.ClientV2(server.key, base_url=server.url).rerank(**asked, max_tokens_per_doc=5)
    assert "max_tokens_per_doc" in caught.value.body["message"]
    with pytest.raises(cohere.UnauthorizedError):
        cohere.ClientV2("wrong", base_url=server.url).rerank(**asked)


@pytest.mark.parametrize("path", ["/rerank", "/v1/rerank", "/openai/v1/rerank"])
def test_jinas_request(server, cross_encoder, tokens, path):
    asked = {"model": "jinaai/jina-reranker-v2", "query": QUERY, "documents": DOCUMENTS}
    reply = server.post(path, json=asked).json()
    assert reply["results"] == [
        {"index": index, "relevance_score": score, "document": {"text": DOCUMENTS[index]}}
        for index, score in ranking(cross_encoder)
    ]
    assert (reply["model"], reply["usage"]["total_tokens"]) == ("reranker", tokens)


def test_text_embeddings_inferences_request(server, cross_encoder):
    asked = {"query": QUERY, "texts": DOCUMENTS, "truncate": True}
    assert server.post("/rerank", json=asked).json() == [
        {"index": index, "score": score} for index, score in ranking(cross_encoder)
    ]
    assert server.post(
        "/rerank", json=asked | {"raw_scores": True, "return_text": True}
    ).json() == [
        {"index": index, "score": score, "text": DOCUMENTS[index]}
        for index, score in ranking(cross_encoder, torch.nn.Identity)
    ]
    refusal = server.post("/rerank", json=asked | {"texts": []})
    assert (refusal.status_code, refusal.json()["error_type"]) == (400, "Validation")


def test_too_many_documents_are_refused(server):
    response = server.post("/v2/rerank", json={"query": QUERY, "documents": ["a"] * 100_001})
    assert response.status_code == 413
    assert "max_items" in response.json()["message"]


@pytest.mark.parametrize(
    ("path", "name", "fields"),
    [
        ("/rerank", "texts", {"query": QUERY, "truncate": False, "top_n": 2}),  # As LiteLLM sends.
        ("/v1/rerank", "documents", {"query": QUERY, "max_chunks_per_doc": 10}),
        ("/embed", "inputs", {"truncate": False}),
        ("/embed", "inputs", {"truncation_direction": "Left"}),
    ],
)
def test_a_rule_for_long_texts_is_refused_only_if_a_text_is_long(server, path, name, fields):
    fitting = server.post(path, json={name: TEXTS[:3], **fields})
    assert fitting.status_code == 200
    if "top_n" in fields:
        assert len(fitting.json()) == 2
    refused = server.post(path, json={name: [TEXTS[0], DOCUMENTS[-1]], **fields})
    assert refused.status_code == 400
    assert f"{name}[1]" in refused.json()["error"]
