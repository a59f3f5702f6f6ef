"""Tests at load whether a model can be decoded in steps, and measures what its cache takes."""

from __future__ import annotations

from typing import Any

import torch
from transformers import cache_utils

from surehand.core.acceleration.decoders import is_compiled
from surehand.core.acceleration.padding import equal_within_rounding
from surehand.core.acceleration.tf32 import full_float32
from surehand.models.huggingface.decoding.decoder import CannotStep
from surehand.models.huggingface.decoding.passes import Passes, Row
from surehand.models.huggingface.decoding.sampling import decodes_plainly, generate_alone

_TEXT = "the film was not good, but it was long and it was so bad"
_STEPS = 3
_CHUNK = 8
_INT8_ERROR = 0.15  # Rounding inputs to 8 bits magnifies the slightest difference between passes.
_PLAIN_LAYERS = ("DynamicLayer", "DynamicSlidingWindowLayer")
_GREEDY = {"do_sample": False, "num_beams": 1, "num_return_sequences": 1}


@torch.inference_mode()
@full_float32()
def run_trial(passes: Passes, tokenizer: Any, is_int8: bool) -> int:
    """Return the cache's size for one token, if steps give the logits that `generate` gives."""
    if not passes.knows_positions:
        raise CannotStep("it cannot be told each text's position")
    tokens = tokenizer.encode(_TEXT, add_special_tokens=False)
    short, middle, long = tokens[:2], tokens[1:6], (tokens * _CHUNK)[: _CHUNK + 3]
    rows, expected = [], {}
    for prompt in (short, middle, long):
        output = _generate(passes.model, prompt)
        whole = output.sequences[0].tolist()
        start = len(whole) - len(output.logits)
        row = Row(whole[:start], prompt if passes.has_encoder else [])
        rows.append(row)
        expected[row] = whole, dict(enumerate(output.logits, start))

    def compare(some: list[Row], logits: torch.Tensor | None) -> None:
        for row, actual in zip(some, () if logits is None else logits):
            whole, wanted = expected[row]
            if len(row.tokens) in wanted:
                _check_close(actual, wanted[len(row.tokens)][0], passes.model.dtype, is_int8)
            row.tokens.append(whole[min(len(row.tokens), len(whole) - 1)])

    # Two padded prompts start. A step later, a third joins that was read in two chunks.
    batch = passes.new_batch()
    compare(rows[:2], passes.read(rows[:2], _CHUNK))
    logits = passes.read(rows[2:], _CHUNK)
    while logits is not None and rows[2].cached < len(rows[2].tokens):
        logits = passes.read(rows[2:], _CHUNK)
    compare(rows[2:], logits)
    size = max(sum(each[:, :1].nbytes for each in past) for past in rows[2].pasts)
    for joining in (rows[:2], rows[2:]):
        for row in joining:
            batch.add(row)
        batch.prepare_step()
        compare(batch.rows, passes.extend(batch, slice(0, len(batch.rows))))
        batch.finish_step()
    return size


def check_config(model: Any) -> None:
    """Refuse what only a long text would show, or what rounding could hide."""
    if not decodes_plainly(model, {"do_sample": False}):
        raise CannotStep("it has its own way of generating")
    config = model.config.get_text_config()
    rope = str(getattr(config, "rope_parameters", None) or getattr(config, "rope_scaling", None))
    if "longrope" in rope or "dynamic" in rope or getattr(config, "use_dynamic_ntk", None):
        raise CannotStep("its position encoding depends on the longest text in a batch")
    if getattr(config, "attention_chunk_size", None):
        raise CannotStep("it attends within fixed chunks")
    if is_compiled(model):
        raise CannotStep("it is compiled, and every new shape of a batch would compile it again")


def _generate(model: Any, prompt: list[int]) -> Any:
    output = generate_alone(
        model,
        prompt,
        **_GREEDY,
        max_new_tokens=_STEPS,
        min_length=None,
        min_new_tokens=_STEPS,
        use_cache=True,
        cache_implementation=None,
        output_logits=True,
        return_dict_in_generate=True,
    )
    cache: Any = next(
        (each for each in output.values() if isinstance(each, cache_utils.Cache)), None
    )
    cache = getattr(cache, "self_attention_cache", cache)
    if type(cache) is not cache_utils.DynamicCache or any(
        type(layer).__name__ not in _PLAIN_LAYERS for layer in cache.layers
    ):
        raise CannotStep("its cache holds something other than attention keys and values")
    return output


def _check_close(actual: Any, expected: Any, dtype: torch.dtype, is_int8: bool) -> None:
    if is_int8:
        is_close = (actual - expected).abs().max() <= _INT8_ERROR * expected.abs().max()
    else:
        is_close = equal_within_rounding(actual, expected, dtype)
    if not is_close:
        raise CannotStep("its answers in a shared batch differ from those of generate")
