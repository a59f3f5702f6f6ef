"""A Hugging Face language model that answers with its new text alone, as a plain string.

surehand serve handlers/text_generator.py --model-dir FOLDER
"""

from __future__ import annotations

from typing import Any

from surehand import TextGenerator


class Completer(TextGenerator):
    def postprocess(self, result: Any, stop: str = "") -> str:  # type: ignore[override]
        text: str = super().postprocess(result, return_full_text=False)[0]["generated_text"]
        return text.partition(stop)[0] if stop else text
