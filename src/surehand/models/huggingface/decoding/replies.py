"""Streams a chat's reply that the tokenizer's `response_template` parses into a message."""

from __future__ import annotations

import inspect
from typing import Any

_TEXT_FIELDS = ("content", "reasoning_content", "thinking")


def can_stream_replies(tokenizer: Any) -> bool:
    """Earlier versions of transformers parse only whole replies, or parse no token ids."""
    try:
        from transformers.utils.chat_parsing import ResponseParser
    except ImportError:
        return False
    takes_ids = "tokenizer" in inspect.signature(ResponseParser).parameters
    return takes_ids and bool(getattr(tokenizer, "response_template", None))


class ReplyPieces:
    """A piece is new content as text, or an assistant's message with the new part of each field.

    Only text fields are sent as they grow. The others, such as tool calls, are in the last piece.
    """

    def __init__(self, tokenizer: Any, prompt: list[int], tools: Any, has_stops: bool) -> None:
        from transformers.utils.chat_parsing import ResponseParser

        template = tokenizer.response_template
        # Ids tell a control token from its spelling, but only text can be cut at a stop string.
        self._reads_ids = tokenizer.is_fast and not has_stops
        self._parser = ResponseParser(
            template,
            prompt if self._reads_ids else tokenizer.decode(prompt),
            tools=tools,
            tokenizer=tokenizer if self._reads_ids else None,
        )
        self._strips = {
            name: field.get("content_args", {}).get("strip", True)
            for name, field in template["fields"].items()
            if name in _TEXT_FIELDS
            and field.get("content", "text") == "text"
            and not field.get("transform")
        }
        self._joins = {name: template["fields"][name].get("join") for name in self._strips}
        self._written = dict.fromkeys(self._strips, "")
        self._sent = dict.fromkeys(self._strips, "")
        self._unparsed, self._has_failed = "", False
        self._read(self._parser.initial_events)

    def add(self, text: str, tokens: list[int], is_last: bool) -> Any:
        """Return the piece for these new tokens, whose text is `text`, or None."""
        self._unparsed += text
        if not self._has_failed:
            try:
                piece = self._parse(tokens if self._reads_ids else text, is_last)
            except Exception:  # The rest is then sent as the model wrote it.
                self._has_failed = True
            else:
                self._unparsed = "" if piece else self._unparsed
                return piece
        return self._unparsed or None if is_last else None

    def _parse(self, new: str | list[int], is_last: bool) -> Any:
        self._read(self._parser.feed(new))
        message: dict[str, Any] = {}
        if is_last:
            message, events = self._parser.finalize()
            self._read(events)
        for name, written in self._written.items():
            text = written.strip() if self._strips[name] else written
            message[name], self._sent[name] = text[len(self._sent[name]) :], text
        fields = {name: value for name, value in message.items() if value and name != "role"}
        if set(fields) == {"content"} and isinstance(fields["content"], str):
            return fields["content"]
        return {"role": "assistant", **fields} if fields else None

    def _read(self, events: list[dict[str, Any]]) -> None:
        for event in events:
            name = event["field"]
            if name not in self._written:
                continue
            written = self._written[name]
            if event["type"] == "region_chunk":
                self._written[name] += event["text"]
            elif event["type"] == "region_open" and written and self._joins[name]:
                self._written[name] += self._joins[name]
