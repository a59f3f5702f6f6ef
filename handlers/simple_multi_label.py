"""A SimpleTransformers multi-label classifier that always gives at least its best label.

surehand serve handlers/simple_multi_label.py --model-dir outputs/
"""

from __future__ import annotations

from typing import Any

from surehand import SimpleMultiLabel


class Tags(SimpleMultiLabel):
    def postprocess(
        self, scores: list[float], threshold: float | None = None, top_k: int | None = None
    ) -> list[Any]:
        applying = super().postprocess(scores, threshold, top_k)
        return applying or super().postprocess(scores, threshold=0, top_k=1)
