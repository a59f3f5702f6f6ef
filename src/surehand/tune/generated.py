"""How `tune` compares a generator's texts, of which one different token changes all the rest.

The reference model reads each text that a candidate wrote, and judges every token in its place.
"""

from __future__ import annotations

import math
from typing import Any

from surehand.handler import Handler

_NEW_TOKENS = 32  # This keeps each trial short. Later tokens are rounded no differently.
_MIN_PROBABILITY_RATIO = 0.5


def answer_with_tokens(handler: Any) -> bool:
    """Make a ready-made generator give short answers, as tokens. Return whether it is one.

    A subclass that reads the text, for example to find a label, is compared by its own answers.
    """
    from surehand.models.huggingface.generators import TextGenerator, TextToText

    if not isinstance(handler, (TextGenerator, TextToText)):
        return False
    if any(map(handler._overrides, ("predict", "postprocess"))):
        return False

    def postprocess(result: Any, **_: Any) -> dict[str, Any]:
        prompt, sequence = result.prompt.tokens["input_ids"], result.sequences[0]
        start = 1 if isinstance(handler, TextToText) else len(prompt)
        limit = handler._new_tokens(result.prompt, None)
        return {
            "prompt": prompt,
            "start": sequence[:start],
            "new": sequence[start:],
            "settings": dict(result.prompt.settings, max_new_tokens=limit),
        }

    handler._new_tokens_limit = min(handler._new_tokens_limit, _NEW_TOKENS)
    vars(handler)["postprocess"] = postprocess
    return True


class TokenJudge(Handler):
    """Counts the tokens of an answer that the reference finds much less likely than its best."""

    def __init__(self, generator: Any) -> None:
        self.model, self.device = generator.model, generator.device

    def predict(self, answers: list[dict[str, Any]]) -> list[int]:
        return [self._misses(**answer) for answer in answers]

    def _misses(
        self, prompt: list[int], start: list[int], new: list[int], settings: Any, shared: int
    ) -> int:
        """The first `shared` tokens are those that the reference wrote itself."""
        import torch

        from surehand.core.acceleration.decoders import logits_of, text_inputs
        from surehand.models.huggingface.decoding.decoder import Decoding
        from surehand.models.huggingface.decoding.sampling import Sampler

        greedy = {**settings, "do_sample": False, "num_beams": 1, "num_return_sequences": 1}
        processors = Sampler(self.model, Decoding(prompt, greedy)).processors
        sequence = start + new
        logits = logits_of(self.model, text_inputs(self.model, prompt, sequence[:-1]))
        ids, misses = torch.tensor([sequence], device=self.device), 0
        for at in range(len(start) + shared, len(sequence)):
            scores = processors(ids[:, :at], logits[None, at - 1].to(self.device))[0]
            misses += not scores[sequence[at]] - scores.max() >= math.log(_MIN_PROBABILITY_RATIO)
        return misses


def to_judge(expected: list[Any], got: list[Any]) -> list[dict[str, Any]]:
    """Return `TokenJudge`'s items for the answers that differ from the reference's."""
    items = []
    for wanted, answer in zip(expected, got):
        pairs = enumerate(zip(wanted["new"], answer["new"]))
        shared = next((index for index, (a, b) in pairs if a != b), len(wanted["new"]))
        if shared < len(answer["new"]):
            items.append({**answer, "shared": shared})
    return items
