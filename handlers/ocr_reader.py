"""Returns the text in an image as one string, without the lines that have a low score.

surehand serve handlers/ocr_reader.py --model-dir ~/.EasyOCR
"""

from __future__ import annotations

from typing import Any

from surehand import EasyOCRReader


class PlainTextReader(EasyOCRReader):
    def postprocess(self, lines: list[Any], min_score: float = 0.3) -> str:
        sure = (line for line in lines if line["score"] is None or line["score"] >= min_score)
        return "\n".join(line["text"] for line in sure)
