"""Runs a generator's items on a `Decoder`, and turns their tokens into pieces and answers."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Callable

from surehand.core.engine.stepper import Stepper
from surehand.core.pieces import Answered, Usage
from surehand.models.huggingface.decoding.decoder import Decoder, Decoding
from surehand.models.huggingface.decoding.detokenizer import Detokenizer


@dataclass
class Generation:
    """The state of one item."""

    sequence: Decoding
    text: Detokenizer
    answer: Callable[[list[int]], Any]
    """Makes what `predict` would return from the tokens that `generate` would return."""
    tokens_read: int = 0


class GenerationStepper(Stepper):
    """A subclass adds `takes` and `describe`, which know the handler's parameters."""

    def __init__(self, decoder: Decoder, has_own_budget: bool) -> None:
        self.decoder = decoder
        self.max_cost = None if has_own_budget else decoder.max_tokens

    def describe(self, value: Any, parameters: Mapping[str, Any]) -> Generation:
        raise NotImplementedError

    def start(self, value: Any, parameters: Mapping[str, Any]) -> Generation:
        state = self.describe(value, parameters)
        self.decoder.add(state.sequence)
        return state

    def step(self, states: list[Generation]) -> list[Any]:
        self.decoder.step([state.sequence for state in states])
        return [state.sequence.error or _read_new_tokens(state) for state in states]

    def release(self, state: Generation) -> None:
        self.decoder.remove(state.sequence)


def _read_new_tokens(state: Generation) -> str | Answered | Exception | None:
    sequence, text, piece = state.sequence, state.text, ""
    try:
        while state.tokens_read < len(sequence.tokens) and not text.has_stopped:
            piece += text.add(sequence.tokens[state.tokens_read])
            state.tokens_read += 1
        reason = "stop" if text.has_stopped else sequence.finish_reason
        if reason is None:
            return piece or None
        usage = Usage(len(sequence.prompt), state.tokens_read, reason)
        answer = state.answer(sequence.start + sequence.tokens[: state.tokens_read])
        return Answered(piece + text.finish() or None, usage, answer)
    except Exception as error:  # A tokenizer may lack a token that the model has.
        return error
