"""Picks a sequence's next token with the logits processors that `generate` would use for it."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from transformers import (
    EosTokenCriteria,
    GenerationMixin,
    MaxLengthCriteria,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
)
from transformers.modeling_outputs import BaseModelOutput

from surehand.models.huggingface.decoding.decoder import Decoding

_PLAIN_CACHES = (None, "dynamic", "static", "hybrid", "sliding_window")


def decodes_plainly(model: Any, settings: Mapping[str, Any]) -> bool:
    """Whether `model.generate` is transformers' own, and takes one token from each pass."""
    function = model.generate
    if getattr(function, "keywords", {}).keys() == {"stop_strings", "stopping_criteria"}:
        function = function.func  # This is the work of `apply_stop_strings`.
    if getattr(function, "__func__", None) is not GenerationMixin.generate:
        return False
    config = copy.copy(model.generation_config)
    vars(config).update({"num_beams": 1, "num_return_sequences": 1, **settings})
    return (
        config.num_return_sequences == 1
        and config.get_generation_mode() in ("greedy_search", "sample")
        and not getattr(config, "penalty_alpha", None)
        and config.guidance_scale in (None, 1)
        and config.cache_implementation in _PLAIN_CACHES
    )


def generate_alone(model: Any, prompt: list[int], **settings: Any) -> Any:
    ids = torch.tensor([prompt], device=model.device)
    # Without these, transformers warns on every call. One row is never padded.
    quiet = {"max_length": None, "pad_token_id": model.generation_config.pad_token_id or 0}
    return model.generate(input_ids=ids, attention_mask=torch.ones_like(ids), **quiet | settings)


class PlainSettings(NamedTuple):
    """All that a sequence needs, if it needs only what any runtime can do."""

    limit: int
    ends: list[int]
    top_k: int
    """This is 1 for greedy decoding, and 0 for no limit."""
    temperature: float


class Sampler:
    def __init__(self, model: Any, sequence: Decoding) -> None:
        """Let `generate` prepare for this sequence, and keep what it would decode with."""
        self._sequence = sequence
        # Preparing a cache would take as long as all the rest.
        skipped: dict[str, Any] = {"cache_implementation": None, "use_cache": False}
        if model.config.is_encoder_decoder:
            nothing: Any = torch.zeros(1, len(sequence.prompt), 1)
            skipped["encoder_outputs"] = BaseModelOutput(last_hidden_state=nothing)
        self._ids, self.processors, criteria, config = generate_alone(
            model, sequence.prompt, custom_generate=_preparations, **sequence.settings | skipped
        )
        sequence.start = self._ids[0].tolist()
        self._limit = config.max_length - len(sequence.start)
        # These two are checked without tensors, which is several times faster.
        plain = (EosTokenCriteria, MaxLengthCriteria)
        self._criteria = [each for each in criteria if type(each) not in plain]
        ends = [each.eos_token_id for each in criteria if type(each) is EosTokenCriteria]
        self._ends = {token for each in ends for token in each.flatten().tolist()}
        self._forces_end = config.forced_eos_token_id is not None
        self._samples, self._generator = config.do_sample, None
        if config.do_sample and sequence.seed is not None:
            self._generator = torch.Generator(model.device).manual_seed(sequence.seed)

    @property
    def needs_logits(self) -> bool:
        """Whether `pick` reads more than the likeliest token."""
        return bool(self.processors or self._samples or self._criteria)

    def plain_settings(self) -> PlainSettings | None:
        if self._criteria or self._generator or not self._ends:
            return None
        top_k, temperature = 0 if self._samples else 1, 1.0
        for each in self.processors:
            if type(each) is TopKLogitsWarper:
                top_k = each.top_k
            elif type(each) is TemperatureLogitsWarper:
                temperature = each.temperature
            else:
                return None
        return PlainSettings(self._limit, sorted(self._ends), top_k, temperature)

    def pick(self, logits: torch.Tensor, likeliest: int) -> int:
        """Add a token to the sequence, and end the sequence if that is its last."""
        sequence, token, scores = self._sequence, likeliest, logits[None]
        if self.processors or self._samples:
            scores = self._process(scores.clone())
            token = self._sample(scores) if self._samples else int(scores.argmax())
        if self.processors or self._criteria:
            self._ids = torch.cat([self._ids, self._ids.new_tensor([[token]])], 1)
        sequence.tokens.append(token)
        is_full = len(sequence.tokens) >= self._limit
        # BART and Marian put an end token in the last place, even in the middle of a sentence.
        has_ended = token in self._ends and not (is_full and self._forces_end)
        if has_ended or any(each(self._ids, scores) for each in self._criteria):
            sequence.finish_reason = "stop"
        elif is_full:
            sequence.finish_reason = "length"
        return token

    def _sample(self, scores: torch.Tensor) -> int:
        if self._generator:  # A seed must give the tokens that it gives in `generate`.
            return int(torch.multinomial(scores.softmax(-1), 1, generator=self._generator))
        # `multinomial` draws a random number for every token, so leave out the impossible ones.
        left = _possible_tokens(scores)
        return int(left[torch.multinomial(scores[0, left].softmax(-1), 1)])

    def _process(self, scores: Any) -> Any:
        for processor in self.processors:
            if type(processor) is TopPLogitsWarper:
                # It sorts what it is given, so leave out what top_k has already removed.
                left = _possible_tokens(scores)
                scores[:, left] = processor(self._ids, scores[:, left])
            else:
                scores = processor(self._ids, scores)
        return scores


def _possible_tokens(scores: torch.Tensor) -> torch.Tensor:
    return (scores[0] != -torch.inf).nonzero()[:, 0]


def _preparations(
    model: Any,
    input_ids: Any,
    logits_processor: Any,
    stopping_criteria: Any,
    generation_config: Any,
    **model_kwargs: Any,
) -> Any:
    return input_ids, logits_processor, stopping_criteria, generation_config
