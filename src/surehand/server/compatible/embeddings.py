"""OpenAI's embeddings, and text-embeddings-inference's /embed."""

from __future__ import annotations

import base64
from collections.abc import Iterable
from typing import Any, Literal

from surehand.core.errors import InvalidInput
from surehand.core.pieces import CountedAnswer
from surehand.core.protocol.long_json import dump_answers
from surehand.core.protocol.messages import DecodedRequest, HttpResponse, dump_json
from surehand.server.compatible.errors import unfit_answer
from surehand.server.compatible.numbers import as_vector
from surehand.server.compatible.request import TaskRequest
from surehand.server.compatible.retrieval import (
    check_uncut,
    read_truncation,
    tei_error_response,
    token_count,
)
from surehand.server.compatible.route import TaskRoute


def decode_embeddings(request: TaskRequest) -> DecodedRequest[HttpResponse]:
    texts, label = _texts(request, "input")
    encoding = request.take("encoding_format", Literal["float", "base64"], "float")
    dimensions = _dimensions(request)
    request.pass_on("prompt_name", request.take("prompt_name", str))
    request.ignore("user")

    def reply(counted: list[CountedAnswer]) -> HttpResponse:
        # OpenAI's vectors have length 1, so its users take a dot product for the cosine.
        vectors = _vectors(request, (each.answer for each in counted), dimensions, normalize=True)
        written = map(_as_base64, vectors) if encoding == "base64" else vectors
        entry = b'{"object":"embedding","index":%d,"embedding":%b}'
        data = b",".join(entry % each for each in enumerate(map(dump_json, written)))
        rest: dict[str, Any] = {"object": "list", "model": request.model.name}
        if (count := token_count(counted)) is not None:
            rest["usage"] = {"prompt_tokens": count, "total_tokens": count}
        return HttpResponse(b'%b,"data":[%b]}' % (dump_json(rest)[:-1], data))

    return DecodedRequest(texts, request.parameters, label, reply, wants_usage=True)


def decode_embed(request: TaskRequest) -> DecodedRequest[HttpResponse]:
    texts, label = _texts(request, "inputs")
    normalize = request.take("normalize", bool, True)
    dimensions = _dimensions(request)
    request.pass_on("prompt_name", request.take("prompt_name", str))
    request.refuse("encoding_format", ["float"])
    rules = read_truncation(request)

    def reply(counted: list[CountedAnswer]) -> HttpResponse:
        check_uncut(rules, counted, label)
        answers = (each.answer for each in counted)
        return HttpResponse(dump_answers(_vectors(request, answers, dimensions, normalize)))

    return DecodedRequest(texts, request.parameters, label, reply, wants_usage=True)


def _texts(request: TaskRequest, name: str) -> tuple[list[str], str]:
    """Return the items, and their label in errors."""
    given = request.require(name)
    texts = given if isinstance(given, list) else [given]
    if not texts:
        raise InvalidInput(f'"{name}" is empty. Send a text, or a list of texts')
    for text in texts:
        if type(text[0] if isinstance(text, list) and text else text) is int:
            raise InvalidInput(
                f'"{name}" holds token ids, which may be from another model\'s tokenizer. Send '
                "text. With LangChain's OpenAIEmbeddings, set check_embedding_ctx_length=False"
            )
        if not isinstance(text, str):
            raise InvalidInput(f'"{name}" must be a text, or a list of texts')
    return texts, f"{name}[{{}}]" if isinstance(given, list) else name


def _dimensions(request: TaskRequest) -> int | None:
    dimensions: int | None = request.take("dimensions", int)
    if dimensions is not None and dimensions < 1:
        raise InvalidInput(f'"dimensions" must be 1 or more, not {dimensions}')
    return dimensions


def _vectors(
    request: TaskRequest, answers: Iterable[Any], dimensions: int | None, normalize: bool
) -> list[Any]:
    import numpy as np

    vectors = []
    for answer in answers:
        vector = as_vector(answer)
        if vector is None:
            raise unfit_answer(request.model.name, "embeddings", "a list of finite numbers", answer)
        if dimensions and dimensions > len(vector):
            raise InvalidInput(
                f'"dimensions" must be at most {len(vector)}, the length of this model\'s vectors'
            )
        vector = vector[:dimensions]
        if normalize and (length := np.linalg.norm(vector.astype(np.float64))):
            vector = (vector / length).astype(np.float32)
        vectors.append(vector)
    return vectors


def _as_base64(vector: Any) -> str:
    return base64.b64encode(vector.astype("<f4").tobytes()).decode()


EMBEDDINGS = TaskRoute("embeddings", decode_embeddings, ("input",))
EMBED = TaskRoute("embeddings", decode_embed, ("inputs",), tei_error_response)
