"""Running `generate` on a chunk, so that each prompt gets what it would have got alone."""

from __future__ import annotations

from collections.abc import Hashable
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

from surehand.core.errors import InvalidInput, SetupError
from surehand.models.grouping import in_groups
from surehand.models.huggingface.batching import BatchedModel
from surehand.models.huggingface.limits import within
from surehand.models.huggingface.text import TextModel, Tokens

MAX_NEW_TOKENS = 1024
_USUAL_NEW_TOKENS = 256  # As in the pipelines.
_MAX_SEQUENCES = 8
_RANGES = {
    "num_beams": (1, _MAX_SEQUENCES),
    "num_return_sequences": (1, _MAX_SEQUENCES),
    "repetition_penalty": (0.01, 100),
    "temperature": (0.01, 100),
    "top_k": (0, 1_000_000),
    "top_p": (0, 1),
}


def in_range(**parameters: Any) -> dict[str, Any]:
    """The generation parameters that are set, once each is known to be within its range."""
    given = {name: value for name, value in parameters.items() if value is not None}
    return {name: within(name, value, *_RANGES[name]) for name, value in given.items()}


def check_sequences(count: int, beams: int, do_sample: bool) -> None:
    if count > beams and (beams > 1 or not do_sample):
        raise InvalidInput("num_return_sequences needs as many beams, or do_sample and one")


class Prompt(NamedTuple):
    tokens: Tokens
    source: Any
    """The text or chat that they came from."""


class Generated(NamedTuple):
    prompt: Prompt
    sequences: list[list[int]]
    """As `generate` gives them, without padding."""


class Generator(BatchedModel):
    _option_types: ClassVar[dict[str, type]] = {
        **BatchedModel._option_types,
        "max_new_tokens_limit": int,
    }
    # Each step reads all the weights for one token a row, so even a CPU gains from many rows.
    _cpu_budget = 4096
    _gpu_budget = 32_768
    _speed_up = TextModel._speed_up  # `generate` runs many passes, with a cache between them.
    _sees_padding: ClassVar[tuple[str, ...]]
    """Generation settings that read the prompt's tokens without their mask."""

    def load(self, model_dir: Path, device: str) -> Any:
        model = super().load(model_dir, device)
        self._new_tokens_limit: int = self.options.get("max_new_tokens_limit", MAX_NEW_TOKENS)
        if self._new_tokens_limit < 1:
            raise SetupError("handler: max_new_tokens_limit must be 1 or more.")
        self._saved: dict[str, Any] = model.generation_config.to_diff_dict()
        ends = model.generation_config.eos_token_id
        self._end_tokens = [] if ends is None else [ends] if isinstance(ends, int) else list(ends)
        return model

    def cost(  # type: ignore[override]
        self,
        prompt: Prompt,
        max_new_tokens: int | None = None,
        num_beams: int | None = None,
        num_return_sequences: int = 1,
    ) -> int:
        within("num_return_sequences", num_return_sequences, 1, _MAX_SEQUENCES)
        rows = max(self._beams(num_beams), num_return_sequences)
        return rows * (len(prompt.tokens["input_ids"]) + self._new_tokens(prompt, max_new_tokens))

    def predict(
        self,
        prompts: list[Prompt],
        max_new_tokens: int | None = None,
        num_beams: int | None = None,
        num_return_sequences: int = 1,
        repetition_penalty: float | None = None,
        do_sample: bool = False,
        temperature: float | None = None,
        top_k: int | None = None,
        top_p: float | None = None,
    ) -> list[Generated]:
        beams = self._beams(num_beams)
        check_sequences(num_return_sequences, beams, do_sample)
        sampling = in_range(temperature=temperature, top_k=top_k, top_p=top_p)
        settings = {
            "do_sample": do_sample,
            "num_beams": beams,
            "num_return_sequences": num_return_sequences,
            **in_range(repetition_penalty=repetition_penalty),
            **(sampling if do_sample else {}),
        }

        def run(group: list[Prompt]) -> list[Generated]:
            new_tokens = self._new_tokens(group[0], max_new_tokens)
            return self._answer(group, {**settings, "max_new_tokens": new_tokens})

        keys = [self._key(prompt, max_new_tokens, settings) for prompt in prompts]
        return in_groups(run, prompts, self._keys(keys))

    def _key(self, prompt: Prompt, wanted: int | None, settings: dict[str, Any]) -> Hashable:
        """Equal for prompts that may share a call."""
        in_force = {**self._saved, **settings}
        # "longrope" changes every position's encoding once the longest row passes a threshold.
        needs_equal_lengths = any(in_force.get(name) for name in self._sees_padding) or (
            "longrope" in str(getattr(self.model.config, "rope_scaling", None))
        )
        length = len(prompt.tokens["input_ids"]) if needs_equal_lengths else None
        return self._new_tokens(prompt, wanted), length

    def _beams(self, wanted: int | None) -> int:
        if wanted is None:
            return int(self._saved.get("num_beams") or 1)
        return within("num_beams", wanted, 1, _MAX_SEQUENCES)

    def _new_tokens(self, prompt: Prompt, wanted: int | None) -> int:
        if wanted is None:
            usual = self._saved.get("max_new_tokens") or self._saved_length() or _USUAL_NEW_TOKENS
            wanted = min(usual, self._new_tokens_limit)
        return min(within("max_new_tokens", wanted, 1, self._new_tokens_limit), self._room(prompt))

    def _saved_length(self) -> int | None:
        """The number of new tokens that the model's saved `max_length` stands for, if any."""
        return None

    def _room(self, prompt: Prompt) -> int:
        """How many tokens the model has positions for, in answer to this prompt."""
        raise NotImplementedError

    def _answer(self, prompts: list[Prompt], settings: dict[str, Any]) -> list[Generated]:
        batch = [prompt.tokens for prompt in prompts]
        rows = self._generate(batch, **settings).sequences.tolist()
        # What precedes the new tokens: the padded prompt, or a decoder's start token.
        is_decoder = not self.model.config.is_encoder_decoder
        lengths = [len(tokens["input_ids"]) if is_decoder else 1 for tokens in batch]
        start, count = max(lengths), settings["num_return_sequences"]
        return [
            Generated(
                prompt,
                [
                    row[start - length : start] + self._up_to_end(row[start:])
                    for row in rows[index * count : (index + 1) * count]
                ],
            )
            for index, (prompt, length) in enumerate(zip(prompts, lengths))
        ]

    def _up_to_end(self, tokens: list[int]) -> list[int]:
        ends = (index + 1 for index, token in enumerate(tokens) if token in self._end_tokens)
        return tokens[: next(ends, None)]

    def _generate(self, batch: list[Tokens], **settings: Any) -> Any:
        inputs = self._pad(batch)
        return self.model.generate(
            input_ids=inputs["input_ids"],
            attention_mask=inputs.get("attention_mask"),
            pad_token_id=self._saved.get("pad_token_id", next(iter(self._end_tokens), 0)),
            max_length=None,  # Or a saved one is warned of on every call.
            return_dict_in_generate=True,
            **settings,
        )

    def _logits(self, batch: list[Tokens]) -> Any:
        """Of two steps, as the second is the first to use the cache."""
        import torch

        greedy = {"do_sample": False, "num_beams": 1, "num_return_sequences": 1, "min_length": 0}
        output = self._generate(batch, max_new_tokens=2, output_logits=True, **greedy)
        return torch.stack(output.logits, 1).float().cpu()
