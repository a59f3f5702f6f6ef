"""The two models, their prompts, and the answers that every server is compared with."""

from __future__ import annotations

import hashlib
import itertools
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.measuring import read_texts

NEW_TOKENS = 48
"""Every request has this limit, so a server that batches only equal parameters can batch them."""


class Model(NamedTuple):
    id: str
    is_decoder: bool
    frame: str
    tasks: tuple[tuple[str, int], ...]
    """Each instruction, with the number of sentences that go into it."""

    def prompts(self, sentences: Sequence[str], count: int) -> list[str]:
        """Prompts repeat only once every sentence has begun every task."""
        prompts = []
        for start, (task, length) in zip(range(count), itertools.cycle(self.tasks)):
            text = " ".join(sentences[(start + each) % len(sentences)] for each in range(length))
            prompts.append(self.frame.format(task.format(text)))
        return prompts


MODELS = {
    "smollm2": Model(
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        is_decoder=True,
        # The client applies the chat format, so that every server reads the same tokens.
        frame="<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n",
        tasks=(
            ("Write a story that begins: {}", 1),
            ("Correct the grammar: {}", 1),
            ("Summarize in one short sentence: {}", 2),
            ("Explain what this critic means: {}", 1),
            ("Suggest one title for this review: {}", 1),
        ),
    ),
    "flan-t5": Model(
        "google/flan-t5-small",
        is_decoder=False,
        frame="{}",
        tasks=(
            ("Translate to German: {}", 1),
            ("Translate to French: {}", 1),
            ("Summarize: {}", 4),
            ("Write a long review that begins: {}", 1),
            ("Translate to German: {}", 2),
        ),
    ),
}


def split_prompts(model: Model, measured: int, for_tuning: int) -> tuple[list[str], list[str]]:
    """Return the prompts to measure and those for `surehand tune`, which share no sentence."""
    sentences = read_texts(None)
    ours = [each for index, each in enumerate(sentences) if index % 3]
    return model.prompts(ours, measured), model.prompts(sentences[::3], for_tuning)


class Reference:
    """What `generate` answers to each prompt alone in float32, kept in `cache` between runs."""

    def __init__(self, folder: Path, prompts: list[str], cache: Path) -> None:
        import transformers

        self._tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        inputs = json.dumps([str(folder), transformers.__version__, NEW_TOKENS, prompts])
        file = cache / f"reference-{hashlib.sha256(inputs.encode()).hexdigest()[:12]}.json"
        if not file.exists():
            partial = file.with_suffix(".partial")
            partial.write_text(json.dumps(self._generate(folder, prompts)))
            partial.replace(file)
        self.prompts = prompts
        self.answers: dict[str, str] = dict(zip(prompts, json.loads(file.read_text())))

    def tokens(self, text: str) -> list[int]:
        """Servers count end tokens differently, so the tokens of their texts are counted here."""
        return self._tokenizer.encode(text.strip(), add_special_tokens=False)

    def score(self, answers: list[tuple[str, str]]) -> dict[str, Any]:
        """Count the tokens, the equal answers, and the tokens before each first difference."""
        pairs = [(self.tokens(text), self.tokens(self.answers[prompt])) for prompt, text in answers]
        agreeing = (itertools.takewhile(lambda two: two[0] == two[1], zip(*pair)) for pair in pairs)
        return {
            "answers": len(pairs),
            "equal": sum(given == expected for given, expected in pairs),
            "tokens": sum(len(given) for given, _ in pairs),
            "expected_tokens": sum(len(expected) for _, expected in pairs),
            "agreeing_tokens": sum(len(list(each)) for each in agreeing),
        }

    def _generate(self, folder: Path, prompts: list[str]) -> list[str]:
        from benchmarks.peers.peer_generator import load

        generate = load(str(folder))
        return [generate([prompt], NEW_TOKENS)[0] for prompt in prompts]
