"""Reranking, for the clients of Cohere, Jina and text-embeddings-inference."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from typing import Any

from surehand.core.errors import InvalidInput, RequestError, TooLarge
from surehand.core.pieces import CountedAnswer
from surehand.core.protocol.messages import (
    DecodedRequest,
    HttpResponse,
    dump_json,
    error_document,
    error_response,
)
from surehand.server.compatible.errors import unfit_answer
from surehand.server.compatible.numbers import as_number
from surehand.server.compatible.request import TaskRequest
from surehand.server.compatible.retrieval import (
    check_uncut,
    length_rule,
    read_truncation,
    tei_error_response,
    token_count,
)
from surehand.server.compatible.route import TaskRoute


def decode_either(request: TaskRequest) -> DecodedRequest[HttpResponse]:
    """Both kinds of client use /rerank, and only text-embeddings-inference's send "texts"."""
    texts = request.take("texts", list[str])
    return decode_documents(request) if texts is None else _decode_texts(request, texts)


def decode_documents(
    request: TaskRequest, returns_documents: bool = True
) -> DecodedRequest[HttpResponse]:
    """Cohere's request and Jina's differ little, and one reply holds the fields of both."""
    documents = _documents(request)
    pairs = _pairs(request, "documents", [document["text"] for document in documents])
    top_n = _top_n(request)
    returns_documents = request.take("return_documents", bool, returns_documents)
    max_tokens = request.take("max_tokens_per_doc", int)
    if request.declares("max_tokens_per_doc"):
        request.pass_on("max_tokens_per_doc", max_tokens)
        max_tokens = None
    rules = length_rule(request, "max_chunks_per_doc", request.take("max_chunks_per_doc", int), 1)
    request.refuse("rank_fields", [[], ["text"]])
    request.refuse("return_embeddings", [False])
    request.ignore("priority", "user")

    def reply(counted: list[CountedAnswer]) -> HttpResponse:
        check_uncut(rules, counted, "documents[{}]")
        if max_tokens is not None:
            _check_nothing_to_cut(pairs, counted, max_tokens)
        results = [
            {"index": index, "relevance_score": score}
            | ({"document": documents[index]} if returns_documents else {})
            for index, score in _ranked(request, counted)[:top_n]
        ]
        body: dict[str, Any] = {"id": request.id, "model": request.model.name, "results": results}
        if (count := token_count(counted)) is not None:
            body["usage"] = {"prompt_tokens": count, "total_tokens": count}
            body["meta"] = {"tokens": {"input_tokens": count}}
        return HttpResponse(dump_json(body))

    return DecodedRequest(pairs, request.parameters, "documents[{}]", reply, wants_usage=True)


def _decode_texts(request: TaskRequest, texts: list[str]) -> DecodedRequest[HttpResponse]:
    pairs = _pairs(request, "texts", texts)
    returns_text = request.take("return_text", bool, False)
    top_n, rules = _top_n(request), read_truncation(request)

    def reply(counted: list[CountedAnswer]) -> HttpResponse:
        check_uncut(rules, counted, "texts[{}]")
        ranks = [
            {"index": index, "score": score} | ({"text": texts[index]} if returns_text else {})
            for index, score in _ranked(request, counted)[:top_n]
        ]
        return HttpResponse(dump_json(ranks))

    return DecodedRequest(pairs, request.parameters, "texts[{}]", reply, wants_usage=True)


def _top_n(request: TaskRequest) -> int | None:
    top_n: int = request.take("top_n", int, 0)  # vLLM's clients send 0 for all of them.
    if top_n < 0:
        raise InvalidInput(f'"top_n" must be 1 or more, not {top_n}')
    return top_n or None


def _documents(request: TaskRequest) -> list[dict[str, Any]]:
    """An object's other keys are not ranked. They come back with it, as they do from Cohere."""
    given = request.require("documents")
    if not isinstance(given, list):
        raise InvalidInput('"documents" must be a list of texts')
    documents = [each if isinstance(each, dict) else {"text": each} for each in given]
    for index, document in enumerate(documents):
        if not isinstance(document.get("text"), str):
            raise InvalidInput(f'documents[{index}] must be a text, or an object with a "text"')
    return documents


def _pairs(request: TaskRequest, name: str, texts: list[str]) -> list[list[str]]:
    """Return the items, and ask for scores from 0 to 1, as these clients expect, or raw ones."""
    query = request.require("query", str)
    if not texts:
        raise InvalidInput(f'"{name}" is empty. Send a list of texts')
    if len(query) * len(texts) > (limit := request.model.settings.max_body_bytes):
        raise TooLarge(
            f"the query, repeated for each document, is over max_body_bytes, which is {limit:,}. "
            "Split the request, or raise the setting"
        )
    activation = "none" if request.take("raw_scores", bool) else "sigmoid"
    request.pass_on("raw_scores", activation, "function_to_apply", neutral=["sigmoid"])
    return [[query, text] for text in texts]


def _check_nothing_to_cut(pairs: list[list[str]], counted: list[CountedAnswer], limit: int) -> None:
    """LangChain always sends a limit. It is harmless if the model read less than that anyway."""
    for index, ((_, text), (_, usage)) in enumerate(zip(pairs, counted, strict=True)):
        # Without a count, the bytes stand in, since a token is at least one of them.
        count = usage.prompt_tokens if usage else len(text.encode(errors="replace"))
        if count > limit:
            raise InvalidInput(
                f'"max_tokens_per_doc" is not supported where it may cut a document, as it may '
                f"documents[{index}]. Leave it out, or raise it"
            )


def _ranked(request: TaskRequest, counted: list[CountedAnswer]) -> list[tuple[int, float]]:
    """Return each index with its score, the best first. Equal scores keep their order."""
    scores = []
    for answer, _ in counted:
        score = as_number(answer.get("score") if isinstance(answer, dict) else answer)
        if score is None:
            raise unfit_answer(request.model.name, "rerank", "a finite number", answer)
        scores.append(score)
    return sorted(enumerate(scores), key=lambda each: -each[1])


def _cohere_error_response(error: RequestError) -> HttpResponse:
    body = dump_json({"message": str(error), **error_document(error)})
    return replace(error_response(error), body=body)


RERANK = TaskRoute("rerank", decode_either, ("documents", "texts"), tei_error_response)
RERANK_V1 = TaskRoute("rerank", decode_documents, ("documents",), _cohere_error_response)
RERANK_V2 = replace(RERANK_V1, decode=partial(decode_documents, returns_documents=False))
