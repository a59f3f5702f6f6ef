"""Checks a chat, and passes every field of its messages to the model's chat template."""

from __future__ import annotations

import inspect
import json
from typing import Any, Literal, Optional, TypedDict, Union

from surehand.core.errors import InvalidInput, summarize
from surehand.models.huggingface.text import CHARACTERS_PER_TOKEN, check_unicode, too_long
from surehand.models.item_keys import check_spelling

_OPTIONAL_KEYS = ("content", "tool_calls", "tool_call_id")


class _Role(TypedDict):
    role: str


class _Part(TypedDict):
    type: Literal["text"]


class Message(_Role, total=False):
    """Other keys, such as `tool_calls` and `name`, go to the template as they are."""

    content: Optional[Union[str, list[_Part]]]  # noqa: UP007, UP045 (Python 3.9 evaluates this)


def chat_prompt(
    pipeline: Any, messages: list[Message], tools: list[dict[str, Any]] | None, max_tokens: int
) -> tuple[Any, list[int]]:
    """Return the pipeline's `Chat`, and the token ids that the template makes of it."""
    from jinja2 import TemplateError
    from transformers.pipelines.text_generation import Chat

    if not pipeline.tokenizer.chat_template:
        raise InvalidInput("this model has no chat template. Send its prompt as text")
    if not messages:
        raise InvalidInput("the chat has no messages")
    whole = json.dumps([messages, tools], ensure_ascii=False, default=str)
    if len(messages) > max_tokens or len(whole) > max_tokens * CHARACTERS_PER_TOKEN:
        raise too_long("prompt", max_tokens)
    chat = Chat(_for_template(list(map(_checked, messages)), pipeline.tokenizer))
    check_unicode(whole)

    def tokenize(**keywords: Any) -> list[int]:
        try:
            ids: list[int] = pipeline.preprocess(chat, **keywords)["input_ids"][0].tolist()
        except (TemplateError, TypeError, ValueError) as error:
            raise InvalidInput(f"the model refuses this chat: {summarize(error)}") from None
        return ids

    if not tools:
        return chat, tokenize()
    ids = tokenize(**_tools_keywords(pipeline, tools))
    if ids == tokenize():
        raise InvalidInput("this model's chat template has no place for tools. Leave them out")
    return chat, ids


def _tools_keywords(pipeline: Any, tools: list[dict[str, Any]]) -> dict[str, Any]:
    # Older pipelines ignore `tools`, but all pass these keywords on to the template.
    if "tools" in inspect.signature(pipeline.preprocess).parameters:
        return {"tools": tools}
    return {"tokenizer_encode_kwargs": {"tools": tools}}


def _checked(message: Any) -> dict[str, Any]:
    check_spelling(message, _OPTIONAL_KEYS)
    if message.get("content") is None and not message.get("tool_calls"):
        raise InvalidInput('a message needs "content", unless it has "tool_calls"')
    content = message.get("content", "")
    for text in (
        [part.get("text") for part in content] if isinstance(content, list) else [content or ""]
    ):
        if not isinstance(text, str):
            raise InvalidInput('each part of a message needs a "text"')
        check_unicode(text)
    return {**message, "content": content}


def _for_template(messages: list[dict[str, Any]], tokenizer: Any) -> list[dict[str, Any]]:
    """Join the parts of each message's content, unless the template reads parts itself."""
    last = messages[-1]
    if last["role"] == "assistant":  # The pipeline continues this message's text.
        if last["content"] is None:
            raise InvalidInput("the chat ends with a tool call. Add the tool's answer after it")
        messages = [*messages[:-1], _joined(last)]
    if any(isinstance(each["content"], list) for each in messages) and not _reads_parts(tokenizer):
        return list(map(_joined, messages))
    return messages


def _joined(message: dict[str, Any]) -> dict[str, Any]:
    if not isinstance(message["content"], list):
        return message
    return {**message, "content": "\n".join(part["text"] for part in message["content"])}


def _reads_parts(tokenizer: Any) -> bool:
    """A template that expects text fails on a list, skips it, or prints it with escapes."""
    from jinja2 import TemplateError

    text = "two\nlines"
    chat = [{"role": "user", "content": [{"type": "text", "text": text}]}]
    try:
        return text in tokenizer.apply_chat_template(chat, tokenize=False)
    except (TemplateError, TypeError):
        return False
