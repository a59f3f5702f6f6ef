"""The interface of a backend that turns running sequences into their next tokens."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any


class CannotStep(Exception):
    """A backend cannot decode this model. The message says why, as the end of a sentence."""


@dataclass(eq=False)
class Decoding:
    """One sequence in progress. The backend adds its tokens, and says when it has ended."""

    prompt: list[int]
    settings: dict[str, Any]
    """The arguments of `generate`. The saved generation config supplies all the others."""
    seed: int | None = None
    start: list[int] = field(default_factory=list)
    """The tokens before the new ones: the prompt, or an encoder-decoder's start token."""
    tokens: list[int] = field(default_factory=list)
    """The new tokens so far, with the end token if there is one."""
    finish_reason: str | None = None
    """This becomes "stop" or "length"."""
    error: Exception | None = None


class Decoder:
    """Advances sequences. This base class takes none, which leaves them all to `generate`."""

    max_tokens: int | None = None
    """How many tokens, of prompts and answers together, its cache has memory for."""

    def takes(self, settings: Mapping[str, Any]) -> bool:
        """Whether it can do what `generate` does with these arguments."""
        return False

    def add(self, sequence: Decoding) -> None:
        """Accept a sequence, and set its `start`. Slow work belongs in `step`."""
        raise NotImplementedError

    def step(self, sequences: list[Decoding]) -> None:
        """Give each of these sequences any number of tokens, or an error.

        They are some of the sequences that have been added and have not ended.
        """
        raise NotImplementedError

    def remove(self, sequence: Decoding) -> None:
        """Free what a sequence holds, whether or not it has ended."""
        raise NotImplementedError
