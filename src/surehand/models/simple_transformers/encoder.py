"""Running a wrapper's encoder directly, without the pool and fixed padding of its `predict`."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import islice
from typing import Any

from surehand.core.errors import InvalidInput
from surehand.models.huggingface.text import EncoderModel, Tokens
from surehand.models.simple_transformers.wrapper import WrappedModel, checked

# The library pads every text to max_seq_length. These architectures answer the same without that.
# Others may not: MobileBERT looks at the next token, and BigBird's attention follows the length.
_IGNORES_PADDING = {
    *("albert", "bert", "camembert", "deberta", "distilbert", "electra", "flaubert", "longformer"),
    *("modernbert", "mpnet", "rembert", "roberta", "squeezebert", "xlm", "xlm-roberta"),
}
_MAX_WINDOWS = 128
_WINDOWS_PER_PASS = 16
_MOST_CHARACTERS_PER_TOKEN = 30
_XLNET_CLS_SEGMENT = 2


class WrappedEncoder(WrappedModel, EncoderModel):
    """An item is one or more windows of tokens, each a row of the network's input."""

    def _adapt_to(self, wrapper: Any) -> None:
        super()._adapt_to(wrapper)
        # Quantised layers scale by the whole input, so padding and neighbours both change a row.
        self._is_quantised = wrapper.args.dynamic_quantize
        ignores_padding = wrapper.config.model_type in _IGNORES_PADDING
        self._keeps_padding = self._is_quantised or not ignores_padding
        if not self._is_quantised:
            self._speed_up(wrapper.model)

    def _filled(self, tokens: Tokens) -> Tokens:
        """Padded as the library pads, if the network can tell."""
        if not self._keeps_padding:
            return tokens
        return dict(self.tokenizer.pad(tokens, padding="max_length", max_length=self.max_length))

    def _framed(self, ids: list[int], separators: int = 1) -> Tokens:
        """With the special tokens that the library adds itself, rather than the tokenizer's."""
        self._check_ids(ids)
        cls, ids = self.tokenizer.cls_token_id, ids + [self.tokenizer.sep_token_id] * separators
        if self.model.args.model_type == "xlnet":
            segments = [0] * len(ids) + [_XLNET_CLS_SEGMENT]
            tokens = {"input_ids": [*ids, cls], "token_type_ids": segments}
        else:
            tokens = {"input_ids": [cls, *ids]}
        return self._filled({**tokens, "attention_mask": [1] * (len(ids) + 1)})

    def _whole_ids(self, text: str, step: int) -> list[int]:
        """Every token of a text that is read in windows, each `step` tokens after the last."""
        most = self.options.get("max_windows", _MAX_WINDOWS) * step
        if len(text) <= most * _MOST_CHARACTERS_PER_TOKEN:
            encoded = self.tokenizer(checked(text), add_special_tokens=False, verbose=False)
            ids: list[int] = encoded["input_ids"]
            if len(ids) <= most:
                return ids
        raise InvalidInput(
            f"the text is longer than {most} tokens. Split it, or raise the max_windows option"
        )

    def _forward(self, items: list[list[Tokens]]) -> list[list[Any]]:
        """For each item, the network's outputs for each of its windows."""
        rows = [window for windows in items for window in windows]
        size = 1 if self._is_quantised else max(len(items), _WINDOWS_PER_PASS)
        outputs = (
            output
            for start in range(0, len(rows), size)
            for output in self._read(self.model.model(**self._pad(rows[start : start + size])))
        )
        return [list(islice(outputs, len(windows))) for windows in items]

    def _read(self, output: Any) -> Iterator[Any]:
        """One value for each row of a pass."""
        yield from output[0].float().cpu()


def cost_of(windows: list[Tokens]) -> int:
    return len(windows) * len(windows[0]["input_ids"])
