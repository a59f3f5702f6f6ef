"""Reading the numbers in a handler's answer, which may be Python's or numpy's.

numpy is imported on first use, since most servers never need it in the front end.
"""

from __future__ import annotations

import math
from typing import Any


def as_number(answer: Any) -> float | None:
    """Return a finite number, or None for anything else."""
    import numpy as np

    number: Any = answer.tolist() if isinstance(answer, np.ndarray | np.generic) else answer
    return number if type(number) in (int, float) and math.isfinite(number) else None


def as_vector(answer: Any) -> Any:
    """Return a list of finite numbers as float32, or None for anything else."""
    import numpy as np

    try:
        vector = np.asarray(answer)
    except ValueError:  # Its rows differ in length.
        return None
    if vector.ndim != 1 or not vector.size or vector.dtype.kind not in "fiu":
        return None
    vector = vector.astype(np.float32)
    return vector if np.isfinite(vector).all() else None
