"""What the generators' hooks pass to each other, and the new text of an answer."""

from __future__ import annotations

import inspect
from functools import partial
from typing import Any, NamedTuple

from surehand.models.huggingface.decoding.detokenizer import (
    Decode,
    Detokenizer,
    before_stop,
    decode_verbatim,
    removes_spaces,
)
from surehand.models.huggingface.text import Tokens


class TokenizedPrompt(NamedTuple):
    tokens: Tokens
    source: Any
    """The text or chat that the tokens came from."""
    settings: tuple[tuple[str, int | None], ...] = ()
    """The arguments of `generate` that this prompt needs."""
    tools: Any = None


class Generated(NamedTuple):
    prompt: TokenizedPrompt
    sequences: list[list[int]]
    """The token ids that `generate` returned, without padding."""


class _Limited(Generated):
    """A subclass, since users' code may unpack the two fields of `Generated`."""

    stops: tuple[str, ...]
    max_new_tokens: int


def with_limits(result: Generated, stops: tuple[str, ...], max_new_tokens: int) -> Generated:
    """Record what could end an answer, which `postprocess` and the finish reason depend on."""
    marked = _Limited(*result)
    marked.stops, marked.max_new_tokens = stops, max_new_tokens
    return marked


def stops_of(result: Generated) -> tuple[str, ...]:
    return getattr(result, "stops", ())


class NewText:
    """Decodes an encoder-decoder's new tokens."""

    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer
        self._removes_spaces: bool | None = None

    def new_tokens(self, prompt: TokenizedPrompt, sequence: list[int]) -> list[int]:
        return sequence[1:]

    def decoder(self, prompt: TokenizedPrompt) -> Decode:
        return lambda tokens, _: decode_verbatim(self.tokenizer, tokens)

    def of(self, prompt: TokenizedPrompt, sequence: list[int]) -> str:
        return self.decoder(prompt)(self.new_tokens(prompt, sequence), True)

    def detokenizer(self, prompt: TokenizedPrompt, stops: tuple[str, ...]) -> Detokenizer:
        decode = self.decoder(prompt)
        if self._removes_spaces is None:
            self._removes_spaces = removes_spaces(self.tokenizer, decode)
        return Detokenizer(self.tokenizer, decode, stops, self._removes_spaces)


class ContinuedText(NewText):
    """Decodes a prompt's continuation with the pipeline, whose rules differ between versions."""

    def __init__(self, pipeline: Any) -> None:
        super().__init__(pipeline.tokenizer)
        self._pipeline = pipeline
        added = self.tokenizer.added_tokens_decoder if parses_replies(self.tokenizer) else {}
        self._special = {token for token, each in added.items() if each.special}

    def _without_special(self, tokens: list[int]) -> list[int]:
        """The pipeline keeps special tokens if the tokenizer parses replies, even in plain text."""
        return [token for token in tokens if token not in self._special]

    def new_tokens(self, prompt: TokenizedPrompt, sequence: list[int]) -> list[int]:
        return sequence[len(prompt.tokens["input_ids"]) :]

    def decoder(self, prompt: TokenizedPrompt) -> Decode:
        is_parsed = parses_reply_to(self.tokenizer, prompt)

        def decode(tokens: list[int], follows_prompt: bool) -> str:
            ids = prompt.tokens["input_ids"] if follows_prompt else []
            tokens = tokens if is_parsed else self._without_special(tokens)
            return str(self._record(ids, ids + tokens, "", "NEW_TEXT")["generated_text"])

        return decode

    def answer(
        self,
        prompt: TokenizedPrompt,
        sequence: list[int],
        stops: tuple[str, ...],
        is_full: bool,
        skips_special: bool = False,
    ) -> Any:
        ids, kind = prompt.tokens["input_ids"], "FULL_TEXT" if is_full else "NEW_TEXT"
        record = partial(self._record, ids, source=prompt.source, kind=kind, tools=prompt.tools)
        is_parsed = parses_reply_to(self.tokenizer, prompt)
        if (stops or skips_special) and not is_parsed:
            sequence = ids + self._without_special(self.new_tokens(prompt, sequence))
        text = self.of(prompt, sequence) if stops else ""
        kept = before_stop(text, stops)
        if kept == text:
            return record(sequence)
        if is_full and is_parsed:
            return record(ids + self.tokenizer.encode(kept, add_special_tokens=False))
        answer = record(sequence)
        whole = answer["generated_text"]
        holder, key = (
            (answer, "generated_text") if isinstance(whole, str) else (whole[-1], "content")
        )
        holder[key] = holder[key][: len(kept) - len(text)]
        return answer

    def _record(
        self, ids: list[int], sequence: list[int], source: Any, kind: str, tools: Any = None
    ) -> Any:
        import torch
        from transformers.pipelines.text_generation import ReturnType

        finish = self._pipeline.postprocess
        # Newer pipelines parse a reply's tool calls, with the types that the tools declare.
        if tools and "tools" in inspect.signature(finish).parameters:
            finish = partial(finish, tools=tools)
        output = {
            "prompt_text": source,
            "input_ids": torch.tensor([ids], dtype=torch.long),
            "generated_sequence": torch.tensor([[sequence]], dtype=torch.long),
        }
        try:
            return finish(output, return_type=ReturnType[kind])[0]
        except ValueError:
            if isinstance(source, str) or not parses_replies(self.tokenizer):
                raise
        # The reply cannot be parsed, as when the limit on its length cuts a tool call short.
        text = finish(output, return_type=ReturnType.NEW_TEXT)[0]["generated_text"]
        return {"generated_text": [*source.messages, {"role": "assistant", "content": text}]}


def parses_replies(tokenizer: Any) -> bool:
    """Whether the pipeline parses a chat's reply, so that its content is not the new text."""
    return any(getattr(tokenizer, name, None) for name in ("response_template", "response_schema"))


def parses_reply_to(tokenizer: Any, prompt: TokenizedPrompt) -> bool:
    """A text is only continued, and so is a chat that ends with the assistant's message."""
    messages = getattr(prompt.source, "messages", None)
    return bool(messages and messages[-1]["role"] != "assistant" and parses_replies(tokenizer))
