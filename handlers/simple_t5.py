"""A SimpleTransformers T5 model that adds its task's prefix, so that callers send bare text.

surehand serve handlers/simple_t5.py --model-dir outputs/
"""

from __future__ import annotations

from typing import Any

from surehand import SimpleT5


class Summariser(SimpleT5):
    examples = ("Markets closed higher on Friday.",)

    def preprocess(self, text: str, max_new_tokens: int = 60) -> Any:  # type: ignore[override]
        return super().preprocess(f"summarize: {text}", max_new_tokens)
