"""A T5 model that translates from English, into the language that a request names.

surehand serve handlers/text_to_text.py --model-dir google-t5/t5-small
"""

from __future__ import annotations

from typing import Any, Literal

from surehand import TextToText


class Translator(TextToText):
    def preprocess(  # type: ignore[override]
        self, text: str, into: Literal["German", "French", "Romanian"] = "German"
    ) -> Any:
        return super().preprocess(f"translate English to {into}: {text}")
