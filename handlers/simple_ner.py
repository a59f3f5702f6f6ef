"""A SimpleTransformers tagger that answers with whole entities by default.

surehand serve handlers/simple_ner.py --model-dir outputs/
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Literal

from surehand import SimpleNER


class Entities(SimpleNER):
    def postprocess(
        self,
        entities: list[dict[str, Any]],
        aggregation_strategy: Literal["none", "simple"] = "simple",
        ignore_labels: Sequence[str] = ("O",),
    ) -> list[dict[str, Any]]:
        return super().postprocess(entities, aggregation_strategy, ignore_labels)
