"""Scores each document against a query, and says whether it is worth keeping.

surehand serve handlers/reranker.py --model-dir cross-encoder/ms-marco-MiniLM-L6-v2

{"instances": ["a document", ...], "parameters": {"query": "a question", "threshold": 0}}
"""

from __future__ import annotations

from typing import TypedDict

from surehand import Reranker


class Verdict(TypedDict):
    score: float
    relevant: bool


class RelevanceFilter(Reranker):
    def postprocess(self, score: float, threshold: float = 0.0) -> Verdict:
        """The default threshold suits a model that gives logits, as the MS MARCO ones do."""
        return Verdict(score=float(score), relevant=bool(score > threshold))
