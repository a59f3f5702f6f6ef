"""A SimpleTransformers question answerer that gives its best guess rather than no answer.

    surehand serve handlers/simple_question_answerer.py --model-dir outputs/

It needs transformers 4.
"""

from __future__ import annotations

from typing import Any

from surehand import SimpleQuestionAnswerer


class BestGuess(SimpleQuestionAnswerer):
    def postprocess(self, answers: list[Any], top_k: int = 1) -> Any:
        spans = [each for each in answers if each["answer"]]
        return super().postprocess(spans or answers, top_k)
