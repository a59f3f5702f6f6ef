"""A SimpleTransformers Seq2Seq model that always offers three wordings, by beam search.

surehand serve handlers/simple_seq2seq.py --model-dir outputs/
"""

from __future__ import annotations

from typing import Any

from surehand import SimpleSeq2Seq


class Paraphraser(SimpleSeq2Seq):
    def preprocess(self, text: str) -> Any:  # type: ignore[override]
        return super().preprocess(text, num_beams=4, num_return_sequences=3, do_sample=False)

    def postprocess(self, wordings: list[dict[str, str]]) -> list[str]:
        return [each["generated_text"] for each in wordings]
