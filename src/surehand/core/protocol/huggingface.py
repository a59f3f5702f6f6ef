"""The request of Hugging Face's inference API, `{"inputs": ..., "parameters": {...}}`."""

from __future__ import annotations

from typing import Any

from surehand.core.errors import InvalidInput, quote, suggest
from surehand.core.protocol import on_error
from surehand.core.protocol.long_json import dump_answers
from surehand.core.protocol.messages import (
    DecodedRequest,
    HttpResponse,
    dump_json,
    merge_parameters,
    sole_response,
)
from surehand.core.protocol.v2 import ModelMetadata
from surehand.core.protocol.v2_rest import parameters_of

# These steer the hosted service's cache and loading, so none of them changes an answer.
_OPTIONS = ("use_cache", "use_gpu", "wait_for_model")
_OWN_KEYS = ("inputs", "parameters", "options", "stream")


def decode(
    document: dict[str, Any], model: ModelMetadata, is_always_json: bool = False
) -> DecodedRequest[HttpResponse]:
    inputs, parameters = document["inputs"], parameters_beside_inputs(document, model)
    is_text = not model.interface.items.takes_bytes

    def reply_to_list(answers: list[Any]) -> HttpResponse:
        return HttpResponse(dump_answers([_in_api_form(each, is_text) for each in answers]))

    def reply_to_one(answers: list[Any]) -> HttpResponse:
        (answer,) = answers
        first = answer[0] if isinstance(answer, list) and answer else answer
        # For these tasks, the API answers a single input as it does a list of one.
        if _has_keys(answer, "generated_text") or (is_text and _has_keys(first, "label", "score")):
            return reply_to_list(answers)
        answer = _in_api_form(answer, is_text)
        return HttpResponse(dump_json(answer)) if is_always_json else sole_response(answer)

    if isinstance(inputs, list):
        return DecodedRequest(inputs, parameters, "inputs[{}]", reply_to_list)
    return DecodedRequest([inputs], parameters, "inputs", reply_to_one, is_sole=not is_always_json)


def _in_api_form(answer: Any, is_text: bool) -> Any:
    """Reshape the answers for which the API differs from transformers' pipelines."""
    if is_text and _has_keys(answer, "label", "score"):
        return [answer]
    if _has_keys(answer, "generated_text"):
        # The request does not name its task, and the client reads only that task's key.
        keys = ("generated_text", "summary_text", "translation_text")
        return dict.fromkeys(keys, answer["generated_text"])
    if _has_keys(answer, "sequence", "labels", "scores"):
        pairs = zip(answer["labels"], answer["scores"])
        return [{"label": label, "score": score} for label, score in pairs]
    return answer


def _has_keys(answer: Any, *keys: str) -> bool:
    return isinstance(answer, dict) and answer.keys() == set(keys)


def parameters_beside_inputs(document: dict[str, Any], model: ModelMetadata) -> dict[str, Any]:
    """Take every unknown key as a parameter, which is how an embedder's are sent."""
    options = document.get("options") or {}
    if not isinstance(options, dict):
        raise InvalidInput('the request needs "options" as an object')
    for name in options:
        if name not in _OPTIONS:
            raise InvalidInput(f"unknown option {quote(name)}. {suggest(name, _OPTIONS)}")
    if document.get("stream"):
        if model.interface.streams:
            raise InvalidInput('leave "stream" out, and send the header Accept: text/event-stream')
        raise InvalidInput('answers cannot be streamed. Leave "stream" out')
    others = {key: value for key, value in document.items() if key not in _OWN_KEYS}
    parameters = merge_parameters(parameters_of(document), others)
    on_error.check_not_among(parameters, model.interface)
    return parameters
