"""Reading the numbers in a column of CSV, where every cell is text."""

from __future__ import annotations

import itertools
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from surehand.core.errors import InvalidInput, quote
from surehand.core.schema.raw import LooseText

_WHOLE = re.compile(r"-?(0|[1-9]\d{0,17})", re.ASCII)
_DECIMAL = re.compile(r"[-+]?((0|[1-9]\d*)\.\d*|\.\d+|\d+(?=[eE]))([eE][-+]?\d{1,3})?", re.ASCII)
_WITH_COMMA = re.compile(r"-?\d+(\.\d{3})*(,\d+)+(\.\d+)?([eE][-+]?\d{1,3})?", re.ASCII)
_DECIMAL_COMMA = re.compile(r"-?\d+,\d+([eE][-+]?\d{1,3})?", re.ASCII)
_MAYBE_THOUSANDS = re.compile(r"-?[1-9]\d{0,2}[,.]\d{3}", re.ASCII)
_CODE = re.compile(r"0\d+", re.ASCII)
_MISSING = frozenset(("", "na", "n/a", "#n/a", "nan", "null"))


def is_number(text: str) -> bool:
    return any(each.fullmatch(text) for each in (_WHOLE, _DECIMAL, _WITH_COMMA))


def looks_numeric(cells: Sequence[str]) -> bool:
    """Whether all but a few cells are numbers or missing, and none is a code such as "007"."""
    filled = [cell.strip() for cell in cells if cell.strip().lower() not in _MISSING]
    numbers = sum(map(is_number, filled))
    are_few = len(filled) - numbers <= min(numbers, max(2, len(filled) / 10))
    return bool(numbers) and are_few and not any(map(_CODE.fullmatch, filled))


def has_decimal_commas(cells: Sequence[str]) -> bool:
    """Whether more cells prove decimal commas, as 1,5 does, than decimal points."""
    proofs = list(itertools.filterfalse(_MAYBE_THOUSANDS.fullmatch, map(str.strip, cells)))
    kinds = _DECIMAL_COMMA, _DECIMAL
    commas, points = (sum(map(bool, map(each.fullmatch, proofs))) for each in kinds)
    return commas > points


@dataclass(frozen=True)
class NumberFormat:
    title: str
    has_decimal_commas: bool
    refuses_text: bool
    """Whether a cell that is no number fails its row. No annotation may be there to refuse it."""

    def read(self, cell: str) -> Any:
        """Return a number, None for a missing one, or else the text for the handler to judge."""
        text = cell.strip()
        if _WHOLE.fullmatch(text):
            return int(text)
        if self.has_decimal_commas and _DECIMAL_COMMA.fullmatch(text):
            return float(text.replace(",", "."))
        if not self.has_decimal_commas and _DECIMAL.fullmatch(text):
            return float(text)
        if is_number(text):
            raise InvalidInput(
                f"{quote(text)} in the column {quote(self.title)} may have a decimal comma or a "
                "thousands separator. Save the numbers with a decimal point and no separators"
            )
        if text.lower() in _MISSING:
            return None
        if self.refuses_text:
            raise InvalidInput(f"the column {quote(self.title)} holds numbers, not {quote(text)}")
        return LooseText(cell)
