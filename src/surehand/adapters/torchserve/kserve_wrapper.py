"""Undoes what the wrapper in KServe's TorchServe image does to a request under `grpc-v2`.

The wrapper calls `Predictions` with v2 JSON. It keeps only the first element of a BYTES tensor,
which it writes as base64. It drops raw contents and parameters, and the latter leave no trace.
"""

from __future__ import annotations

import base64
import math
import os
import re
from typing import Any

from surehand.core.errors import InvalidInput
from surehand.core.logs import logger
from surehand.core.protocol.v2 import MAX_RANK, is_size

_CONTROL_CHARACTER = re.compile(r"[\0-\x08\x0b\x0c\x0e-\x1f]")


def restore(document: dict[str, Any]) -> None:
    """Decode the BYTES of a v2 request in place, if it came through the wrapper."""
    if list(document) != ["id", "inputs"] or not all(map(_has_wrappers_form, document["inputs"])):
        return
    # KServe's controller sets this for the whole container, and only then is the wrapper on gRPC.
    is_behind_wrapper = os.environ.get("PROTOCOL_VERSION") == "grpc-v2"
    for entry in document["inputs"]:
        if is_behind_wrapper:
            _check_nothing_dropped(entry)
        if entry["datatype"] == "BYTES":
            element = base64.b64decode(entry["data"][0])
            if is_behind_wrapper:
                entry["data"] = [element]
            elif _is_text(element):
                raise InvalidInput(
                    "this looks like base64 from KServe's wrapper. If it is, set "
                    'PROTOCOL_VERSION=grpc-v2 for TorchServe. If not, add "parameters": {}'
                )


def _has_wrappers_form(entry: dict[str, Any]) -> bool:
    if list(entry) != ["name", "shape", "datatype", "data"] or type(entry["data"]) is not list:
        return False
    return entry["datatype"] != "BYTES" or (len(entry["data"]) == 1 and _is_base64(*entry["data"]))


def _is_base64(value: Any) -> bool:
    try:
        return bool(base64.b64encode(base64.b64decode(value)).decode() == value)
    except (TypeError, ValueError):
        return False


def _is_text(content: bytes) -> bool:
    """Many short words are valid base64 too, but few of them decode to text."""
    try:
        return bool(content) and not _CONTROL_CHARACTER.search(content.decode())
    except UnicodeDecodeError:
        return False


def _check_nothing_dropped(entry: dict[str, Any]) -> None:
    shape = entry["shape"][:MAX_RANK]
    # With the shape [-1], nothing would show that an element was dropped.
    is_open = shape == [-1] and entry["datatype"] == "BYTES"
    if is_open or (all(map(is_size, shape)) and len(entry["data"]) < math.prod(shape)):
        cause = (
            "KServe's wrapper passes on only the first BYTES element, and no raw_input_contents. "
            "Send one text or file in contents, with the shape [1], or change the service's "
            "protocol to v2"
        )
        logger.warning("%s.", cause)  # The wrapper turns every error into KeyError: 'outputs'.
        raise InvalidInput(cause)
