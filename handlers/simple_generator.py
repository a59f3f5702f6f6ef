"""A SimpleTransformers language model that always continues a prompt in the same way.

    surehand serve handlers/simple_generator.py --model-dir outputs/

It needs transformers 4.
"""

from __future__ import annotations

from typing import Any

from surehand import SimpleGenerator


class Completer(SimpleGenerator):
    def preprocess(self, text: str, max_new_tokens: int = 30) -> Any:  # type: ignore[override]
        return super().preprocess(text, max_new_tokens, do_sample=False)
