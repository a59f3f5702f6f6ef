"""Embeddings, reranking and transcriptions, translated without a server.

tests/libraries/openai calls them with the real clients.
"""

import base64
import json
import math
import struct
from contextlib import suppress

import httpx
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from surehand.core.errors import InvalidInput, ModelFailed, TooLarge
from surehand.core.pieces import CountedAnswer, Usage
from surehand.core.protocol.messages import Part
from surehand.core.protocol.v2 import ModelMetadata
from surehand.core.schema.signature import Interface
from surehand.core.settings import Settings
from surehand.server.compatible.embeddings import EMBED, EMBEDDINGS
from surehand.server.compatible.request import TaskRequest
from surehand.server.compatible.rerank import RERANK, RERANK_V1, RERANK_V2
from surehand.server.compatible.transcriptions import TRANSCRIPTIONS

SOUND = Part(b"RIFF", "audio/wav")
TIMED = ("return_timestamps",)
ASKED = {"query": "q", "documents": ["a", "b"]}
LEAST = {
    EMBEDDINGS: {"input": "a"},
    EMBED: {"inputs": "a"},
    RERANK: {"query": "q", "texts": ["a"]},
    RERANK_V1: {"query": "q", "documents": ["a"]},
    TRANSCRIPTIONS: {"file": SOUND},
}


def decode(route, declared=(), **fields):
    model = ModelMetadata("m", Settings(), Interface(frozenset(declared)))
    request = TaskRequest("id", fields, model)
    decoded = route.decode(request)
    request.finish()
    return decoded


def respond(decoded, *answers, usage=None):
    counted = [CountedAnswer(each, usage) for each in answers]
    return decoded.reply(counted if decoded.wants_usage else list(answers))


def reply(decoded, *answers, usage=None):
    return json.loads(respond(decoded, *answers, usage=usage).body)


@pytest.mark.parametrize(
    ("route", "field", "neutral", "other"),
    [
        (EMBEDDINGS, "encoding_format", "float", "int8"),
        (EMBEDDINGS, "dimensions", 1, 0),
        (EMBEDDINGS, "prompt_name", None, "query"),
        (EMBEDDINGS, "input_type", None, "query"),
        (EMBED, "encoding_format", "float", "base64"),
        (RERANK, "raw_scores", False, True),
        (RERANK, "top_n", None, -1),
        (RERANK_V1, "top_n", 0, -1),
        (RERANK_V1, "rank_fields", ["text"], ["title"]),
        (RERANK_V1, "relevant_spans", None, {"enabled": True}),
        (TRANSCRIPTIONS, "temperature", 0, 0.2),
        (TRANSCRIPTIONS, "prompt", "", "Ada"),
        (TRANSCRIPTIONS, "language", "", "en"),
        (TRANSCRIPTIONS, "include", None, ["logprobs"]),
        (TRANSCRIPTIONS, "response_format", "text", "diarized_json"),
        (TRANSCRIPTIONS, "timestamp_granularities", ["segment"], ["word", "segment"]),
    ],
)
def test_a_field_that_the_handler_lacks_passes_only_if_neutral(route, field, neutral, other):
    assert decode(route, **LEAST[route], **{field: neutral}).parameters == {}
    with pytest.raises(InvalidInput, match=field):
        decode(route, **LEAST[route], **{field: other})


@pytest.mark.parametrize(
    ("route", "field", "usual", "other", "answer"),
    [
        (EMBED, "truncate", True, False, [1.0]),
        (EMBED, "truncation_direction", "Right", "left", [1.0]),
        (RERANK, "truncate", True, False, 0.5),
        (RERANK_V1, "max_chunks_per_doc", 1, 10, 0.5),
    ],
)
def test_a_rule_for_long_texts_passes_if_no_text_was_cut(route, field, usual, other, answer):
    plain, ruled = (decode(route, **LEAST[route], **{field: each}) for each in (usual, other))
    assert reply(ruled, answer, usage=Usage(3)) == reply(plain, answer, usage=Usage(3))
    for usage in (Usage(3, 0, "length"), None):
        assert reply(plain, answer, usage=usage)
        with pytest.raises(InvalidInput, match=field):
            reply(ruled, answer, usage=usage)


@pytest.mark.parametrize(
    ("route", "fields"),
    [
        (EMBED, {"truncate": False, "truncation_direction": "left", "prompt_name": "query"}),
        (RERANK_V1, {"max_tokens_per_doc": 5}),
        (TRANSCRIPTIONS, {"prompt": "Ada", "temperature": 0.2, "language": "en"}),
    ],
)
def test_a_handler_gets_the_fields_that_it_declares(route, fields):
    assert decode(route, fields, **LEAST[route], **fields).parameters == fields


@pytest.mark.parametrize("ids", [[1, 2], [[1, 2], [3]], ["a", [1]]])
def test_token_ids_are_refused_with_langchains_cure(ids):
    with pytest.raises(InvalidInput, match="check_embedding_ctx_length=False"):
        decode(EMBEDDINGS, input=ids)


@pytest.mark.parametrize(
    ("route", "answer"),
    [
        *((EMBEDDINGS, each) for each in ([], [[1.0]], [[1], []], [math.nan], ["1"], [True], 1.0)),
        *((RERANK_V1, each) for each in ([0.1, 0.9], math.nan, "1", True, {"label": "a"})),
        *((TRANSCRIPTIONS, each) for each in (None, ["a"], {"words": "a"})),
    ],
)
def test_an_answer_that_does_not_fit_is_the_models_failure(route, answer):
    with pytest.raises(ModelFailed, match="does not fit"):
        respond(decode(route, **LEAST[route]), answer)


@given(st.lists(st.floats(-1e6, 1e6, width=32), min_size=1, max_size=8), st.integers(1, 8))
def test_a_vector_is_cut_and_then_normalised_alike_in_both_encodings(vector, dimensions):
    plain, packed = (
        decode(EMBEDDINGS, input="a", dimensions=dimensions, encoding_format=name)
        for name in ("float", "base64")
    )
    if dimensions > len(vector):
        with pytest.raises(InvalidInput, match=f"at most {len(vector)}"):
            reply(plain, vector)
        return
    floats, text = (reply(each, vector)["data"][0]["embedding"] for each in (plain, packed))
    length = math.hypot(*vector[:dimensions]) or 1
    assert floats == pytest.approx([each / length for each in vector[:dimensions]], abs=1e-6)
    assert list(struct.unpack(f"<{dimensions}f", base64.b64decode(text))) == floats


@given(st.lists(st.integers(-3, 3), min_size=1, max_size=8), st.integers(1, 9))
def test_results_come_best_first_with_their_own_documents(scores, top_n):
    documents = [{"text": "a", "id": index} for index in range(len(scores))]
    decoded = decode(RERANK_V1, query="q", documents=documents, top_n=top_n)
    results = reply(decoded, *scores)["results"]
    expected = sorted((-score, index) for index, score in enumerate(scores))[:top_n]
    assert [(-each["relevance_score"], each["index"]) for each in results] == expected
    assert all(each["document"]["id"] == each["index"] for each in results)


def test_a_handler_that_counts_nothing_reports_no_usage():
    assert "usage" not in reply(decode(EMBEDDINGS, input="a"), [1.0])
    assert reply(decode(RERANK_V2, **ASKED), np.float32(1), {"score": np.array(2)}) == {
        "id": "id",
        "model": "m",
        "results": [{"index": 1, "relevance_score": 2}, {"index": 0, "relevance_score": 1}],
    }


def test_a_limit_on_a_documents_tokens_passes_only_if_it_would_cut_nothing():
    decoded = decode(RERANK_V2, query="q", documents=["é" * 3], max_tokens_per_doc=5)
    assert reply(decoded, 1, usage=Usage(5))["results"]
    for usage in (Usage(6), None):
        with pytest.raises(InvalidInput, match="max_tokens_per_doc"):
            reply(decoded, 1, usage=usage)


def test_a_query_counts_against_the_limit_once_for_each_document():
    query = "q" * (Settings().max_body_bytes // 1000)
    assert len(decode(RERANK_V2, query=query, documents=["a"] * 1000).items) == 1000
    with pytest.raises(TooLarge, match="max_body_bytes"):
        decode(RERANK_V2, query=query, documents=["a"] * 1001)


def test_subtitles_have_their_formats_own_times_and_escapes():
    chunks = [
        {"text": " One\n\n<two>", "timestamp": [0.0, 59.9996]},
        {"text": " ", "timestamp": [60, 61]},
        {"text": " Three", "timestamp": [3601.5, None]},
    ]
    srt, vtt = (
        respond(
            decode(TRANSCRIPTIONS, TIMED, file=SOUND, response_format=kind),
            {"text": "", "chunks": chunks},
            usage=Usage(audio_seconds=3602.25),
        ).body.decode()
        for kind in ("srt", "vtt")
    )
    assert srt == (
        "1\n00:00:00,000 --> 00:01:00,000\nOne <two>\n\n2\n01:00:01,500 --> 01:00:02,250\nThree\n\n"
    )
    assert vtt == (
        "WEBVTT\n\n00:00:00.000 --> 00:01:00.000\nOne &lt;two&gt;\n\n"
        "01:00:01.500 --> 01:00:02.250\nThree\n\n"
    )


@pytest.mark.parametrize(
    "chunks", [None, ["a"], [{"text": "a"}], [{"text": "a", "timestamp": [0, None]}]]
)
def test_times_are_never_made_up(chunks):
    with pytest.raises(InvalidInput, match="return_timestamps"):
        decode(TRANSCRIPTIONS, file=SOUND, response_format="srt")
    decoded = decode(TRANSCRIPTIONS, TIMED, file=SOUND, response_format="srt")
    with pytest.raises(ModelFailed, match="chunks"):
        respond(decoded, {"text": "a", "chunks": chunks})


def read_form(**data):
    sent = httpx.Request("POST", "http://localhost", data=data, files={"file": b"RIFF"})
    return TRANSCRIPTIONS._fields(Part(sent.read(), sent.headers["content-type"]), Settings())


def test_a_forms_fields_are_text_and_its_lists_have_brackets():
    fields = read_form(temperature="0.0", stream="false", **{"include[]": ["a", "b"]})
    assert fields.pop("include") == ["a", "b"]
    assert decode(TRANSCRIPTIONS, **fields).items == [b"RIFF"]
    for twice in ({"language": ["en", "fr"]}, {"include": "a", "include[]": "b"}):
        with pytest.raises(InvalidInput, match="twice"):
            read_form(**twice)


def test_a_path_in_place_of_a_file_is_refused():
    with pytest.raises(InvalidInput, match="uploaded file"):
        decode(TRANSCRIPTIONS, file="speech.wav")


_WORDS = st.sampled_from(["text", "word", "srt", "verbose_json", "base64", "left", ""])
_SCALARS = st.none() | st.booleans() | st.integers() | st.floats() | _WORDS | st.just(SOUND)
_VALUES = st.recursive(
    _SCALARS, lambda each: st.lists(each, max_size=3) | st.dictionaries(_WORDS, each, max_size=2)
)


@pytest.mark.parametrize("route", LEAST, ids=lambda route: route.decode.__name__)
@given(data=st.data())
def test_any_value_of_a_field_is_answered_or_refused(route, data):
    known = TaskRequest("id", LEAST[route], ModelMetadata("m", Settings(), Interface()))
    route.decode(known)
    values = _VALUES.filter(lambda value: route.takes_form or "Part(" not in repr(value))
    fields = data.draw(st.dictionaries(st.sampled_from(known._known), values, max_size=2))
    answer = {"embeddings": [3.0, 4.0], "rerank": 0.5}.get(route.task, {"text": "a", "chunks": []})
    with suppress(InvalidInput):
        decoded = decode(route, TIMED, **LEAST[route] | fields)
        texts = [
            text for each in decoded.items for text in (each if route.task == "rerank" else [each])
        ]
        assert texts
        assert all(isinstance(text, bytes if route.takes_form else str) for text in texts)
        assert respond(decoded, *[answer] * len(decoded.items)).status == 200
