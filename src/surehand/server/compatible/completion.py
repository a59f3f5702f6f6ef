"""Writing a handler's answers as one of OpenAI's completions, whole or as a stream of chunks."""

from __future__ import annotations

import os
import time
from collections.abc import Mapping
from typing import Any

from surehand.core.errors import RequestError
from surehand.core.pieces import CountedAnswer, Usage
from surehand.core.protocol.events import DONE, event
from surehand.core.protocol.messages import HttpResponse, dump_json
from surehand.server.compatible.errors import openai_error_document, unfit_answer

Content = dict[str, Any]
"""The fields of OpenAI's message, without the role. A plain completion has only "content"."""


class Completion:
    """The reply to one request of /v1/completions."""

    id_prefix, whole_object, chunk_object = "cmpl", "text_completion", "text_completion"

    def __init__(self, model: str, parameters: Mapping[str, Any], choices: int) -> None:
        """`choices` is how many items each prompt became."""
        self._model, self._parameters, self._choices = model, parameters, choices
        self._id, self._created = f"{self.id_prefix}-{os.urandom(12).hex()}", int(time.time())

    def response(self, answers: list[CountedAnswer]) -> HttpResponse:
        choices = []
        for index, (answer, usage) in enumerate(answers):
            content = self.read(answer)
            reason = _finish_reason(usage, "tool_calls" in content)
            choices.append(_choice(index, self.whole(content), reason))
        usage_field = self.usage([each.usage for each in answers])
        return HttpResponse(dump_json(self.document(self.whole_object, choices, usage=usage_field)))

    def document(self, kind: str, choices: list[Any], **more: Any) -> dict[str, Any]:
        head = {"id": self._id, "object": kind, "created": self._created, "model": self._model}
        return {**head, "choices": choices, **more}

    def usage(self, usages: list[Usage | None]) -> dict[str, int] | None:
        """A prompt counts once, however many choices it has. Nothing is made up for no count."""
        counted = [each for each in usages if each is not None]
        if len(counted) < len(usages):
            return None
        prompt = sum(each.prompt_tokens for each in counted[:: self._choices])
        new = sum(each.completion_tokens for each in counted)
        return {"prompt_tokens": prompt, "completion_tokens": new, "total_tokens": prompt + new}

    def read(self, answer: Any) -> Content:
        """Read an answer or a piece, or raise an error if it does not fit the task."""
        match answer:
            case str(text) | {"generated_text": str(text)}:
                return {"content": text}
            # In a pipeline's list, the text starts with the prompt unless it was told otherwise.
            case [{"generated_text": str(text)}] if self._is_new_text_only:
                return {"content": text}
        raise unfit_answer(self._model, "completions", "the new text", answer)

    @property
    def _is_new_text_only(self) -> bool:
        return self._parameters.get("return_full_text") is False

    def whole(self, content: Content) -> dict[str, Any]:
        return {"text": content["content"]}

    def delta(self, content: Content, is_first: bool) -> dict[str, Any]:
        return {"text": content.get("content", "")}


class ChatCompletion(Completion):
    """The reply to one request of /v1/chat/completions."""

    id_prefix, whole_object, chunk_object = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def read(self, answer: Any) -> Content:
        match answer:
            case str(text):
                return {"content": text}
            case [{"generated_text": str(text)}] if self._is_new_text_only:
                return {"content": text}
            case [{"generated_text": [*_, dict(message)]}] if "role" not in message:
                return self._message(message)  # A response template need not name the role.
            case [{"generated_text": [*_, {"role": "assistant"} as message]}]:
                return self._message(message)
            case {"role": "assistant"}:
                return self._message(answer)
            case [*texts, {"role": "assistant"} as last] if all(isinstance(t, str) for t in texts):
                content = self._message(last)  # A stream of text ended with a message.
                text = "".join(texts) + (content["content"] or "")
                return {**content, "content": text or content["content"]}
        raise self._unfit(answer)

    def _message(self, message: Mapping[str, Any]) -> Content:
        text, calls = message.get("content"), message.get("tool_calls") or []
        thoughts = message.get("reasoning_content") or message.get("thinking")
        if not isinstance(text, str | None) or not isinstance(calls, list):
            raise self._unfit(message)
        content: Content = {"content": text or (None if calls else "")}
        if isinstance(thoughts, str):
            content["reasoning_content"] = thoughts
        if calls:
            content["tool_calls"] = [self._tool_call(each) for each in calls]
        return content

    def _tool_call(self, call: Any) -> dict[str, Any]:
        match call:
            case {"function": {"name": str(name)} as function}:
                arguments = function.get("arguments") or {}
                text = arguments if isinstance(arguments, str) else dump_json(arguments).decode()
                # Some chat templates accept only ids of nine letters and digits.
                id = str(call.get("id") or os.urandom(5).hex()[:9])
                return {"id": id, "type": "function", "function": {"name": name, "arguments": text}}
        expected = 'each tool call as {"function": {"name": ..., "arguments": ...}}'
        raise unfit_answer(self._model, "chat", expected, call)

    def _unfit(self, answer: Any) -> RequestError:
        expected = 'the reply as text, or as {"role": "assistant", "content": TEXT}'
        return unfit_answer(self._model, "chat", expected, answer)

    def whole(self, content: Content) -> dict[str, Any]:
        return {"message": {"role": "assistant", **content}}

    def delta(self, content: Content, is_first: bool) -> dict[str, Any]:
        return {"delta": {"role": "assistant", **content} if is_first else content}


def _choice(index: int, fields: dict[str, Any], reason: str | None) -> dict[str, Any]:
    return {"index": index, **fields, "logprobs": None, "finish_reason": reason}


def _finish_reason(usage: Usage | None, calls_tools: bool) -> str:
    reason = usage.finish_reason if usage else "stop"
    return "tool_calls" if calls_tools and reason == "stop" else reason


class CompletionEvents:
    """The `EventWriter` of a streamed completion."""

    def __init__(self, completion: Completion, includes_usage: bool) -> None:
        self._completion = completion
        self._usage_field = {"usage": None} if includes_usage else {}
        self._tool_calls: dict[int, int] = {}
        """How many each choice has sent. A choice is here from its first chunk on."""
        self._usages: dict[int, Usage | None] = {}

    def piece(self, index: int, piece: Any) -> bytes:
        return self._chunk(index, self._completion.read(piece))

    def item_ended(self, index: int, answer: Any) -> bytes:
        if isinstance(answer, RequestError):  # The client raises on this, and so leaves.
            self._usages[index] = None
            return event(openai_error_document(answer))
        whole, usage = answer
        self._usages[index], unsent = usage, b""
        if whole is not None:
            content = self._completion.read(whole)
            unsent = b"" if index in self._tool_calls else self._chunk(index, content)
        reason = _finish_reason(usage, bool(self._tool_calls.get(index)))
        return unsent + self._chunk(index, {}, reason)

    def end(self, error: RequestError | None) -> bytes:
        if error:
            return event(openai_error_document(error)) + DONE
        completion = self._completion
        usage = completion.usage([usage for _, usage in sorted(self._usages.items())])
        if not (self._usage_field and usage):
            return DONE
        return event(completion.document(completion.chunk_object, [], usage=usage)) + DONE

    def _chunk(self, index: int, content: Content, reason: str | None = None) -> bytes:
        completion, is_first = self._completion, index not in self._tool_calls
        sent = self._tool_calls.setdefault(index, 0)
        if calls := content.get("tool_calls"):
            content["tool_calls"] = [{"index": at, **each} for at, each in enumerate(calls, sent)]
            self._tool_calls[index] += len(calls)
        choices = [_choice(index, completion.delta(content, is_first), reason)]
        return event(completion.document(completion.chunk_object, choices, **self._usage_field))
