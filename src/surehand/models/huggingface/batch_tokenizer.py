"""Tokenises upcoming texts in batches, which is several times as fast as one call for each."""

from __future__ import annotations

import copy
from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from typing import Any
from weakref import WeakValueDictionary

Tokens = dict[str, list[int]]
Texts = tuple[str, ...]
"""One text, or a pair."""

# A batch takes about 50 ms on one core, for which it holds up the worker's other requests.
_CHARACTERS_PER_BATCH = 100_000
_MAX_CHARACTERS = 2_000_000


class _Batch:
    def __init__(self) -> None:
        self.texts: list[Texts] = []
        self.characters = 0
        self.future: Future[dict[Texts, Tokens]] | None = None
        self.tokens: dict[Texts, Tokens] | None = None


class BatchTokenizer:
    """`take` gives the tokenizer's own result for texts that `prefetch` was told about."""

    def __init__(self, tokenizer: Any, max_length: int, in_background: bool) -> None:
        """`in_background` suits a GPU. On a CPU, a thread would take a core from the model."""
        self._tokenizer = tokenizer
        self._max_length = max_length
        self._thread: ThreadPoolExecutor | None = None
        if in_background:
            # Each call sets a tokenizer's padding and truncation, so threads cannot share one.
            with suppress(Exception):  # One with a step written in Python cannot be copied.
                self._threads_copy = copy.deepcopy(tokenizer)
                self._thread = ThreadPoolExecutor(1, "tokenizer")
        self._batches: WeakValueDictionary[Texts, _Batch] = WeakValueDictionary()

    def prefetch(self, upcoming: Iterable[Texts | None]) -> list[object]:
        """Return the batch of each item taken. A batch is forgotten once nothing refers to it."""
        taken: list[object] = []
        open_batches: dict[int, _Batch] = {}  # Texts and pairs cannot share a batch.
        batches, characters = [], 0
        for texts in upcoming:
            if not texts:
                taken.append(None)
                continue
            batch = open_batches.get(len(texts))
            if not batch or batch.characters >= _CHARACTERS_PER_BATCH:
                batch = open_batches[len(texts)] = _Batch()
                batches.append(batch)
            size = sum(map(len, texts))
            batch.texts.append(texts)
            batch.characters += size
            self._batches[texts] = batch
            taken.append(batch)
            if (characters := characters + size) >= _MAX_CHARACTERS:
                break
        if self._thread:
            for batch in batches:
                batch.future = self._thread.submit(self._encode, self._threads_copy, batch.texts)
        return taken

    def take(self, texts: Texts) -> Tokens | None:
        """Return None for texts that the caller must tokenise itself."""
        batch = self._batches.get(texts)
        if not batch:
            return None
        if batch.tokens is None:
            # A batch that the thread has not started may be behind those of a large request.
            if batch.future and not batch.future.cancel():
                batch.tokens = batch.future.result()
            else:
                batch.tokens = self._encode(self._tokenizer, batch.texts)
        tokens = batch.tokens.get(texts)
        return tokens and {name: list(row) for name, row in tokens.items()}

    def _encode(self, tokenizer: Any, batch: list[Texts]) -> dict[Texts, Tokens]:
        columns = map(list, zip(*batch))
        try:
            encoded = tokenizer(*columns, truncation=True, max_length=self._max_length)
        except KeyboardInterrupt:
            raise
        except BaseException:  # A panic in Rust is not an Exception.
            return {}  # Each text is then tokenised alone, so only the bad one fails.
        names = list(encoded)
        return {texts: dict(zip(names, rows)) for texts, *rows in zip(batch, *encoded.values())}
