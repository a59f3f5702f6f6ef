"""Sentence embeddings as unit vectors, for a store that ranks by dot product.

surehand serve handlers/embedder.py --model-dir sentence-transformers/all-MiniLM-L6-v2
"""

from __future__ import annotations

from typing import Any

import numpy as np

from surehand import Embedder


class UnitEmbedder(Embedder):
    def preprocess(self, text: str) -> str:
        # Text copied from a page or a PDF is full of line breaks that mean nothing.
        return super().preprocess(" ".join(text.split()))

    def postprocess(self, vector: np.ndarray) -> dict[str, Any]:
        return {"embedding": vector / (np.linalg.norm(vector) or 1)}
