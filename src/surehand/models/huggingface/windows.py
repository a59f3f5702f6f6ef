"""Models that label each token, and so can read a long text as overlapping windows."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from surehand.core.errors import InvalidInput
from surehand.models.huggingface.batching import BatchedModel
from surehand.models.huggingface.limits import count_tokens
from surehand.models.huggingface.text import Tokens

_MAX_WINDOWS = 64
# Prose has about four. This only spares tokenising a text that could never fit.
_CHARACTERS_PER_WINDOW_TOKEN = 20


class Window(NamedTuple):
    tokens: Tokens
    encoding: Any
    """Where each token lies in the text. None from a tokenizer that is not a fast one."""


class Passage(NamedTuple):
    text: str
    windows: list[Window]


class WindowedModel(BatchedModel):
    def load(self, model_dir: Path, device: str) -> Any:
        model = super().load(model_dir, device)
        self.tokenizer.truncation_side = "right"  # Offsets count from the start of the text.
        return model

    def cost(self, passage: Passage) -> int:  # type: ignore[override]
        return sum(len(window.tokens["input_ids"]) for window in passage.windows)

    def _check_fits(self, text: str, room: int, overlap: int, what: str) -> None:
        """`room` is how many of the text's tokens one window holds."""
        most = room + (_MAX_WINDOWS - 1) * (room - overlap)
        if len(text) > most * _CHARACTERS_PER_WINDOW_TOKEN:
            raise InvalidInput(f"the {what} is longer than {_MAX_WINDOWS} windows. Split it")
        count_tokens(self.tokenizer, text, most, what)

    def _windows(self, *texts: str, truncation: str, overlap: int) -> list[Window]:
        cut = self.tokenizer(
            *texts,
            truncation=truncation,
            max_length=self.max_length,
            stride=overlap,
            return_overflowing_tokens=True,
        )
        del cut["overflow_to_sample_mapping"]
        return [
            Window(self._readable({name: rows[index] for name, rows in cut.items()}), encoding)
            for index, encoding in enumerate(cut.encodings)
        ]

    def _logits_by_window(self, passages: list[Passage]) -> Iterator[list[Any]]:
        """For each passage, the logits of each window, without their padding."""
        batch = [window.tokens for passage in passages for window in passage.windows]
        # One long passage runs alone, but even so its windows may not fit in one pass.
        step = max(len(passages), int(self.max_batch_cost or 0) // self.max_length)
        padded = self._logits_as_if_alone(batch, [index // step for index in range(len(batch))])
        rows = (row[: len(tokens["input_ids"])] for row, tokens in zip(padded, batch))
        return (list(islice(rows, len(passage.windows))) for passage in passages)
