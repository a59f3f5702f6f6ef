"""A base class for text models whose items are tokenised in batches, ahead of `preprocess`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from surehand.core.engine.prefetch import prefetch
from surehand.core.errors import InvalidInput
from surehand.models.huggingface.batch_tokenizer import BatchTokenizer, Texts
from surehand.models.huggingface.text import TextModel, Tokens


class PrefetchingModel(TextModel):
    """For a model that gives each item whole to `_tokenize`.

    Tokens are looked up by their exact texts, so a wrong guess about an item costs only time.
    """

    # The double underscores keep these names apart from those of users' subclasses.
    __batches: BatchTokenizer | None = None

    def __init_subclass__(cls, **keywords: Any) -> None:
        super().__init_subclass__(**keywords)
        prefetch.register(cls, cls.__prefetch)

    def _tokenize(self, *texts: str) -> Tokens:
        tokens = self.__batches and self.__batches.take(tuple(map(self._clip, texts)))
        return self._readable(tokens) if tokens else super()._tokenize(*texts)

    def __prefetch(self, values: list[Any], parameters: Mapping[str, Any]) -> list[object]:
        if len(values) < 2 or self._overrides("preprocess") or parameters.get("prompt"):
            return [None] * len(values)
        if not self.__batches:
            self.__batches = BatchTokenizer(self.tokenizer, self.max_length, self.device != "cpu")
        query = parameters.get("query")
        return self.__batches.prefetch(self.__texts_of(value, query) for value in values)

    def __texts_of(self, value: Any, query: Any) -> Texts | None:
        if isinstance(value, str):
            value = (value,) if query is None else (query, value)
        elif isinstance(value, dict):
            value = tuple(value[name] for name in ("text", "text_pair") if name in value)
        # A tokenizer reads an empty second text differently in a batch.
        if not all(text and isinstance(text, str) for text in value):
            return None
        try:
            return tuple(map(self._clip, value))
        except InvalidInput:
            return None
