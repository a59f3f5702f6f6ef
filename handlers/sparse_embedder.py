"""A sparse vector as a weight for each token, which is what Elasticsearch and OpenSearch index.

surehand serve handlers/sparse_embedder.py --model-dir path/to/splade
"""

from __future__ import annotations

from typing import Any

from surehand import SparseEmbedder


class TokenWeights(SparseEmbedder):
    def postprocess(self, vector: dict[str, Any]) -> dict[str, float]:
        tokens = self.tokenizer.convert_ids_to_tokens(vector["indices"])
        return dict(zip(tokens, vector["values"]))
