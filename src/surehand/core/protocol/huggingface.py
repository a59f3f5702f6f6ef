"""The request of Hugging Face's inference API, `{"inputs": ..., "parameters": {...}}`."""

from __future__ import annotations

from typing import Any

from surehand.core.errors import InvalidInput, quote, suggest
from surehand.core.protocol.long_json import dump_answers
from surehand.core.protocol.messages import (
    DecodedRequest,
    HttpResponse,
    dump_json,
    merge_parameters,
)
from surehand.core.protocol.v2 import ModelMetadata
from surehand.core.protocol.v2_rest import parameters_of

# These steer the hosted service's cache and loading, so none of them changes an answer.
_OPTIONS = ("use_cache", "use_gpu", "wait_for_model")
_OWN_KEYS = ("inputs", "parameters", "options", "stream")


def decode(document: dict[str, Any], model: ModelMetadata) -> DecodedRequest[HttpResponse]:
    inputs, parameters = document["inputs"], parameters_beside_inputs(document)
    # The API nests the labels of a text, but not those of an image or a sound.
    nests_labels = not model.interface.items.takes_bytes

    def reply_to_list(answers: list[Any]) -> HttpResponse:
        if nests_labels:
            answers = [[each] if _is_label(each) else each for each in answers]
        return HttpResponse(dump_answers(answers))

    def reply_to_one(answers: list[Any]) -> HttpResponse:
        (answer,) = answers
        first = answer[0] if isinstance(answer, list) and answer else answer
        is_generated = isinstance(answer, dict) and "generated_text" in answer
        if is_generated or (nests_labels and _is_label(first)):
            return reply_to_list(answers)
        return HttpResponse(dump_json(answer))

    if isinstance(inputs, list):
        return DecodedRequest(inputs, parameters, "inputs[{}]", reply_to_list)
    return DecodedRequest([inputs], parameters, "inputs", reply_to_one)


def _is_label(answer: Any) -> bool:
    return isinstance(answer, dict) and answer.keys() == {"label", "score"}


def parameters_beside_inputs(document: dict[str, Any]) -> dict[str, Any]:
    """Take every unknown key as a parameter, which is how an embedder's are sent."""
    options = document.get("options") or {}
    if not isinstance(options, dict):
        raise InvalidInput('the request needs "options" as an object')
    for name in options:
        if name not in _OPTIONS:
            raise InvalidInput(f"unknown option {quote(name)}. {suggest(name, _OPTIONS)}")
    if document.get("stream"):
        raise InvalidInput('answers cannot be streamed. Leave "stream" out')
    others = {key: value for key, value in document.items() if key not in _OWN_KEYS}
    return merge_parameters(parameters_of(document), others)
