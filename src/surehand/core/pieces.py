"""What a step of a stream can return besides a piece, and the token counts of an answer."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple


class Usage(NamedTuple):
    """An item's token counts, which OpenAI's and Cohere's routes report."""

    prompt_tokens: int = 0
    completion_tokens: int = 0
    finish_reason: str = "stop"
    """This is "length" if a limit cut the text short."""
    audio_seconds: float | None = None
    """The length of the sound that a transcription was made from."""


@dataclass(frozen=True)
class Done:
    """Ends an item's stream, after a last piece if it has one."""

    piece: Any = None
    usage: Usage | None = None


@dataclass(frozen=True)
class Answered(Done):
    """Ends the stream of a ready-made generator, whose answer is more than its pieces joined."""

    answer: Any = None
    """What `predict` would have returned for this item. `postprocess` gets it."""


class CountedAnswer(NamedTuple):
    """What a request gets in place of each answer, if it asks for usage."""

    answer: Any
    usage: Usage | None
    """None if the handler does not count tokens."""
