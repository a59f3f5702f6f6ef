"""The real clients get sentence-transformers' own vectors from /v1/embeddings and /embed."""

import numpy as np
import openai
import pytest
from huggingface_hub import InferenceClient
from huggingface_hub.errors import BadRequestError
from langchain_openai import OpenAIEmbeddings
from sentence_transformers import SentenceTransformer

from support.huggingface_models import POSITIONS, TEXTS

LONG = "the film was long " * POSITIONS


@pytest.fixture(scope="module")
def encoder(folders):
    return SentenceTransformer(str(folders["embedder"]), device="cpu")


@pytest.fixture(scope="module")
def tei(server):
    return InferenceClient(f"{server.url}/embed", api_key=server.key)


def assert_close(vectors, expected):
    np.testing.assert_allclose(vectors, expected, atol=1e-4, strict=False)
    assert np.shape(vectors) == expected.shape


@pytest.mark.parametrize(
    ("asked", "arguments"),
    [
        ({}, {}),
        ({"encoding_format": "float", "user": "ada"}, {}),
        ({"dimensions": 5}, {"truncate_dim": 5}),
        ({"extra_body": {"prompt_name": "query"}}, {"prompt": "who was "}),
    ],
)
def test_openais_client_gets_unit_vectors_and_true_counts(client, encoder, asked, arguments):
    texts = [*TEXTS, "", LONG]
    reply = client.embeddings.create(model="text-embedding-3-small", input=texts, **asked)
    expected = encoder.encode(texts, normalize_embeddings=True, **arguments)
    assert_close([each.embedding for each in reply.data], expected)
    assert [each.index for each in reply.data] == list(range(len(texts)))
    read = encoder.preprocess(texts, prompt=arguments.get("prompt"))["attention_mask"].sum()
    assert reply.usage.prompt_tokens == reply.usage.total_tokens == read
    assert reply.model == "embedder"


def test_the_reply_has_every_field_of_openais_type_under_both_prefixes(server):
    bare, prefixed = (
        server.post(f"{prefix}/v1/embeddings", json={"input": "a film"}).text
        for prefix in ("", "/openai")
    )
    assert bare == prefixed
    assert len(openai.types.CreateEmbeddingResponse.model_validate_json(bare).data) == 1


def test_langchain_needs_only_its_one_flag(server, encoder):
    embeddings = OpenAIEmbeddings(
        base_url=f"{server.url}/v1", api_key=server.key, check_embedding_ctx_length=False
    )
    expected = encoder.encode(TEXTS, normalize_embeddings=True)
    assert_close(embeddings.embed_documents(TEXTS), expected)
    assert_close(embeddings.embed_query(TEXTS[0]), expected[0])


@pytest.mark.parametrize(
    ("asked", "complaint"),
    [
        ({"input": [[9906, 1917]]}, "check_embedding_ctx_length=False"),
        ({"input": []}, "is empty"),
        ({"dimensions": 17}, "at most 16"),
        ({"model": "reranker"}, "does not do embeddings"),
        ({"extra_body": {"prompt_name": "qery"}}, 'Did you mean "query"'),
    ],
)
def test_a_refusal_names_its_cause(client, asked, complaint):
    with pytest.raises(openai.BadRequestError) as caught:
        client.embeddings.create(**{"model": "embedder", "input": "a film"} | asked)
    assert complaint in caught.value.body["message"]


@pytest.mark.parametrize(
    ("asked", "arguments"),
    [
        ({"truncate": True, "truncation_direction": "right"}, {"normalize_embeddings": True}),
        ({"normalize": False, "prompt_name": "document"}, {"prompt_name": "document"}),
        ({"dimensions": 3}, {"normalize_embeddings": True, "truncate_dim": 3}),
    ],
)
def test_hugging_faces_client_calls_embed(tei, encoder, asked, arguments):
    expected = encoder.encode([*TEXTS, LONG], **arguments)
    assert_close(tei.feature_extraction([*TEXTS, LONG], **asked), expected)
    assert_close(tei.feature_extraction(TEXTS[0], **asked), expected[:1])


def test_hugging_faces_client_shows_a_refusal(tei):
    with pytest.raises(BadRequestError, match=r'too long.*"truncation_direction"'):
        tei.feature_extraction(LONG, truncation_direction="left")
