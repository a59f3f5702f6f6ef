"""A Hugging Face question answerer that can decline a weak answer.

surehand serve handlers/question_answerer.py --model-dir FOLDER
"""

from __future__ import annotations

from typing import Any

from surehand import QuestionAnswerer


class CautiousAnswerer(QuestionAnswerer):
    def postprocess(self, answer: Any, min_score: float = 0.0) -> Any:
        if isinstance(answer, list):  # The request set top_k.
            return [each for each in answer if each["score"] >= min_score]
        if answer["score"] < min_score:
            return {**answer, "start": 0, "end": 0, "answer": ""}
        return answer
