"""Turning OpenAI's chat messages into those that a chat template reads."""

from __future__ import annotations

from typing import Any

from surehand.core.errors import InvalidInput, TooLarge, quote, suggest
from surehand.core.schema.text import parse_json

MAX_MESSAGES = 10_000
_ROLES = ("system", "developer", "user", "assistant", "tool")
_UNSUPPORTED_KEYS = ("audio", "function_call")


def read_messages(messages: Any) -> list[dict[str, Any]]:
    """Each message's content becomes text, and each tool call's arguments become a dict."""
    if not isinstance(messages, list) or not messages:
        raise InvalidInput('messages: expected a list such as [{"role": "user", "content": "Hi"}]')
    if len(messages) > MAX_MESSAGES:
        raise TooLarge(f"the chat has more than {MAX_MESSAGES:,} messages. Send fewer")
    chat = []
    for index, message in enumerate(messages):
        try:
            chat.append(_message(message))
        except InvalidInput as error:
            raise InvalidInput(f"messages[{index}]: {error}") from None
    if "tool_calls" in chat[-1]:
        raise InvalidInput("the chat ends with a tool call. Add the tool's answer after it")
    return chat


def _message(given: Any) -> dict[str, Any]:
    if not isinstance(given, dict):
        raise InvalidInput('expected an object with "role" and "content"')
    # A client that sends a reply back includes every field that the reply left empty.
    message = {key: value for key, value in given.items() if value not in (None, [])}
    role = message.get("role", "")
    if role not in _ROLES:
        raise InvalidInput(f"no role {quote(role)}. {suggest(str(role), _ROLES)}")
    for key in _UNSUPPORTED_KEYS:
        if key in message:
            raise InvalidInput(f'"{key}" is not supported. Leave it out')
    if "tool_calls" in message:
        calls = message["tool_calls"]
        if not isinstance(calls, list):
            raise InvalidInput('"tool_calls" must be a list')
        message["tool_calls"] = [_tool_call(each) for each in calls]
    elif "content" not in message:
        raise InvalidInput('a message needs "content", unless it has "tool_calls"')
    # Chat templates know OpenAI's newer role by its older name.
    role = "system" if role == "developer" else role
    return {**message, "role": role, "content": _text(message.get("content", ""))}


def _text(content: Any) -> str:
    if isinstance(content, str):
        return content
    if not isinstance(content, list):
        raise InvalidInput('"content" must be text, or a list of parts')
    return "\n".join(map(_part_text, content))


def _part_text(part: Any) -> str:
    match part:
        case {"type": "text", "text": str(text)}:
            return text
        case {"type": str(kind)} if kind != "text":
            raise InvalidInput(f"a part of type {quote(kind)} is not supported. Send only text")
    raise InvalidInput('each part of "content" must be {"type": "text", "text": ...}')


def _tool_call(call: Any) -> dict[str, Any]:
    match call:
        case {"function": {"name": str(name), "arguments": str() | dict() as arguments}}:
            if isinstance(arguments, str):
                try:
                    arguments = parse_json(arguments.strip() or "{}")
                except InvalidInput as error:
                    raise InvalidInput(f"the arguments of {quote(name)}: {error}") from None
            if isinstance(arguments, dict):
                return {**call, "function": {"name": name, "arguments": arguments}}
    raise InvalidInput('a tool call needs a "function" with a "name", and an object as "arguments"')
