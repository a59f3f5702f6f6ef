"""SimpleTransformers vectors of length 1, so that a dot product is a cosine.

surehand serve handlers/simple_representation.py --model-dir outputs/
"""

from __future__ import annotations

from typing import Any

from surehand import SimpleRepresentation


class UnitVectors(SimpleRepresentation):
    def postprocess(self, vectors: Any) -> Any:  # type: ignore[override]
        mean = vectors.mean(0)
        return (mean / mean.norm()).numpy()
