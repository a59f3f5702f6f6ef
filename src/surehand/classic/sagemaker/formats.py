"""The content types that SageMaker's toolkit reads into an array, and writes from one."""

from __future__ import annotations

import io
import json
from typing import Any

from surehand.core.errors import quote
from surehand.core.protocol.bodies import media_type

JSON, CSV = "application/json", "text/csv"
NPY, NPZ = "application/x-npy", "application/x-npz"
ANY = "*/*"
TEXT_TYPES = [JSON, CSV]
ANSWER_TYPES = {JSON, CSV, NPY}


class UnsupportedFormatError(Exception):
    def __init__(self, content_type: str | None) -> None:
        super().__init__(
            f"The content type {quote(content_type or '')} is not supported. Use {JSON}, {CSV} or "
            f"{NPY}, or handle it in the script's input_fn or output_fn."
        )


def decode(obj: Any, content_type: str | None) -> Any:
    import numpy as np

    kind = media_type(content_type or "")
    if kind in TEXT_TYPES:
        text = (obj if isinstance(obj, str) else obj.decode()).removeprefix("\ufeff")
        if kind == JSON:
            return np.array(json.loads(text))
        return np.genfromtxt(io.StringIO(text), dtype=None, delimiter=",")
    if kind == NPY:
        # The toolkit allows pickles here, which lets any caller run code in the worker.
        return np.lib.format.read_array(io.BytesIO(obj), allow_pickle=False)
    raise UnsupportedFormatError(content_type)


def encode(array_like: Any, content_type: str) -> str | bytes:
    import numpy as np

    kind = media_type(content_type)
    if kind == JSON:
        return json.dumps(array_like, default=_to_list)
    if kind == CSV:
        np.savetxt(text := io.StringIO(), array_like, fmt="%s", delimiter=",")
        return text.getvalue()
    if kind == NPY:
        np.save(content := io.BytesIO(), array_like)
        return content.getvalue()
    raise UnsupportedFormatError(content_type)


def parse_accept(accept: str) -> list[str]:
    return [each.strip() for each in accept.split(",")]


def _to_list(value: Any) -> Any:
    if not hasattr(value, "tolist"):
        raise TypeError(f"Object of type {type(value).__name__} is not JSON serializable")
    return value.tolist()
