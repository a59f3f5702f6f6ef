"""Continuous batching for `SimpleT5` and `SimpleSeq2Seq`, with the answers of their wrappers."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from typing import Any

from surehand.models.huggingface.decoding.backends import batch_decoder_for, has_own_budget
from surehand.models.huggingface.decoding.decoder import Decoding
from surehand.models.huggingface.decoding.detokenizer import (
    Detokenizer,
    before_stop,
    check_stops,
    removes_spaces,
)
from surehand.models.huggingface.decoding.parameters import check_generation_parameters
from surehand.models.huggingface.decoding.stepper import Generation, GenerationStepper

COUNTS = ("num_beams", "num_return_sequences")
"""The parameters that decide whether a request runs in steps."""

_T5_TYPES = ("t5", "mt5")
_BART_TYPES = ("bart", "marian")
_PASSED_ON = ("do_sample", "repetition_penalty", "top_k", "top_p")


def can_step(handler: Any) -> bool:
    """A subclass's `preprocess` may ask for beams, which `takes` would not see."""
    wrapper = handler.model
    return (
        not any(map(handler._overrides, ("preprocess", "predict")))
        and type(wrapper).__module__.startswith("simpletransformers.")
        and "predict" not in vars(wrapper)
        and wrapper.args.model_type in (*_T5_TYPES, *_BART_TYPES)
        and not wrapper.args.dynamic_quantize
    )


class WrapperStepper(GenerationStepper):
    def __init__(self, handler: Any) -> None:
        wrapper = handler.model
        wrapper.model.to(wrapper.device)  # The wrapper would do this when it first predicts.
        decoder = batch_decoder_for(handler, lambda: handler.model.model)
        super().__init__(decoder, has_own_budget(handler))
        self._handler, self._is_t5 = handler, wrapper.args.model_type in _T5_TYPES
        self._tokenizer = getattr(wrapper, "decoder_tokenizer", None) or wrapper.tokenizer
        self._removes_spaces = removes_spaces(self._tokenizer, self._decode)
        is_used = decoder.takes({"do_sample": False})  # If not, the network may be any object.
        self._reads_padding = is_used and not self._is_t5 and not _masks_padding(wrapper)
        self.sends_pieces = not handler._overrides("postprocess")

    def takes(self, parameters: Mapping[str, Any]) -> bool:
        args = self._handler.model.args
        counts = (parameters.get(name) or getattr(args, name) for name in COUNTS)
        return (
            all(count == 1 for count in counts)
            and args.skip_special_tokens
            and self.decoder.takes({"do_sample": args.do_sample})
        )

    def describe(self, value: Any, parameters: Mapping[str, Any]) -> Generation:
        args, stops, seed = value.args, check_stops(parameters.get("stop")), parameters.get("seed")
        check_generation_parameters(seed=seed)
        ids = self._handler.tokenizer(
            value.text,
            truncation=True,
            max_length=args.max_seq_length,
            padding="max_length" if self._reads_padding else False,
        )["input_ids"]
        settings = {
            **{name: getattr(args, name) for name in _PASSED_ON},
            **dict.fromkeys(COUNTS, 1),
            "max_new_tokens" if self._is_t5 else "max_length": args.max_length,
        }
        return Generation(
            Decoding(ids, settings, seed),
            Detokenizer(self._tokenizer, self._decode, stops, self._removes_spaces),
            lambda tokens: {"generated_text": before_stop(self._decode(tokens), stops)},
        )

    def piece_of(self, answer: Any) -> str | None:
        return answer["generated_text"] if isinstance(answer, dict) else None

    def _decode(self, tokens: list[int], _: bool = True) -> str:
        decode = partial(self._tokenizer.decode, clean_up_tokenization_spaces=True)
        return str(decode(tokens, skip_special_tokens=True))


def _masks_padding(wrapper: Any) -> bool:
    """`Seq2SeqModel` pads, and passes no mask. Some versions of `generate` then infer one."""
    import torch

    def read_mask(model: Any, input_ids: Any, attention_mask: Any = None, **_: Any) -> bool:
        return attention_mask is not None and not attention_mask.all()

    tokenizer = wrapper.encoder_tokenizer
    ids = torch.tensor([[*tokenizer.encode("a"), tokenizer.pad_token_id]], device=wrapper.device)
    return bool(wrapper.model.generate(input_ids=ids, max_length=2, custom_generate=read_mask))
