"""Runs a generator's items on a `Decoder`, and turns their tokens into pieces and answers."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Callable

from surehand.core.engine.stepper import Stepper
from surehand.core.pieces import Answered, Usage
from surehand.models.huggingface.decoding.decoder import Decoder, Decoding
from surehand.models.huggingface.decoding.detokenizer import Detokenizer
from surehand.models.huggingface.decoding.replies import ReplyPieces


@dataclass
class Generation:
    """The state of one item."""

    sequence: Decoding
    text: Detokenizer
    answer: Callable[[list[int]], Any]
    """Makes what `predict` would return from the tokens that `generate` would return."""
    reply: ReplyPieces | None = None
    """Makes the pieces, if they are not the new text as it is."""
    tokens_read: int = 0
    needs_text: bool = True
    """Whether a caller or a stop string needs the text before the answer has ended."""


class GenerationStepper(Stepper):
    """A subclass adds `takes` and `describe`, which know the handler's parameters."""

    def __init__(self, decoder: Decoder, has_own_budget: bool) -> None:
        self.decoder = decoder
        self.max_cost = None if has_own_budget else decoder.max_tokens

    def describe(self, value: Any, parameters: Mapping[str, Any]) -> Generation:
        raise NotImplementedError

    def start(self, value: Any, parameters: Mapping[str, Any]) -> Generation | Answered:
        """A subclass may return the whole answer for an item that the decoder cannot take."""
        state = self.describe(value, parameters)
        self.decoder.add(state.sequence)
        return state

    def skip_pieces(self, state: Generation | Answered) -> None:
        if isinstance(state, Generation):
            state.needs_text, state.reply = bool(state.text.stops), None

    def step(self, states: list[Generation | Answered]) -> list[Any]:
        if sequences := [each.sequence for each in states if isinstance(each, Generation)]:
            self.decoder.step(sequences)
        return [
            each if isinstance(each, Answered) else each.sequence.error or _read_new_tokens(each)
            for each in states
        ]

    def release(self, state: Generation | Answered) -> None:
        if isinstance(state, Generation):
            self.decoder.remove(state.sequence)


def _read_new_tokens(state: Generation) -> Any:
    """Return a piece, None, `Answered` or an exception."""
    sequence, text, piece, first = state.sequence, state.text, "", state.tokens_read
    try:
        while state.tokens_read < len(sequence.tokens) and not text.has_stopped:
            if state.needs_text:
                piece += text.add(sequence.tokens[state.tokens_read])
            state.tokens_read += 1
        reason = "stop" if text.has_stopped else sequence.finish_reason
        if reason is not None and state.needs_text:
            piece += text.finish()
        if state.reply:
            piece = state.reply.add(piece, sequence.tokens[first : state.tokens_read], bool(reason))
        if reason is None:
            return piece or None
        usage = Usage(len(sequence.prompt), state.tokens_read, reason)
        answer = state.answer(sequence.start + sequence.tokens[: state.tokens_read])
        return Answered(piece or None, usage, answer)
    except Exception as error:  # A tokenizer may lack a token that the model has.
        return error
