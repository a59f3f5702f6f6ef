"""Reading a response as the answers that it holds, whichever server and route it came from."""

from __future__ import annotations

import csv
import io
import math
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

from surehand.core.errors import RequestError
from surehand.core.protocol.bodies import media_type
from surehand.core.protocol.messages import Part
from surehand.core.protocol.v2 import items_of
from surehand.core.protocol.v2_rest import read_inputs
from surehand.core.schema.raw import TensorRow
from surehand.core.schema.text import parse_json
from surehand.core.settings import Settings


class Answers(NamedTuple):
    items: list[Any]
    """One answer for each item of the request."""
    envelope: str = "no envelope"
    """A description of what was around them."""


def read_answers(body: Part) -> Answers:
    """Take the answers out of KServe's envelopes, so that each is judged by itself."""
    value = read_value(body)
    if not isinstance(value, dict):
        return Answers([value])
    if value.keys() == {"predictions"} and isinstance(value["predictions"], list):
        return Answers(value["predictions"], 'the envelope "predictions"')
    if "model_name" in value and isinstance(outputs := value.get("outputs"), list):
        # The rest of a v2 response is an id and the model's name and version, which may differ.
        with suppress(RequestError):
            tensors = read_inputs({"inputs": outputs})
            shapes = sorted(f"{tensor.name} {list(tensor.shape)}" for tensor in tensors)
            rows = [_plain(row) for row in items_of(tensors, Settings())]
            return Answers(rows, f"the outputs {', '.join(shapes)}")
        return Answers([outputs], "v2 outputs")
    return Answers([value])


def read_value(body: Part) -> Any:
    """Return JSON's value, text or bytes. TorchServe sends all three with no content type."""
    try:
        text = body.content.decode()
    except UnicodeError:
        return body.content
    if media_type(body.content_type) == "text/csv":
        with suppress(csv.Error):
            return [list(map(_cell, row)) for row in csv.reader(io.StringIO(text))]
    # As a number, the text 3.10 would agree with 3.1.
    is_text = media_type(body.content_type).startswith("text/")
    if not is_text or text.lstrip().startswith(("{", "[")):
        with suppress(RequestError):
            return parse_json(text)
    return text


def _cell(text: str) -> Any:
    for number in (int, float):
        with suppress(ValueError):
            return number(text)
    return text


def _plain(row: Any) -> Any:
    if isinstance(row, dict):
        return {name: _plain(value) for name, value in row.items()}
    return row.nested() if isinstance(row, TensorRow) else row


def leaves(value: Any) -> Iterator[Any]:
    """Yield everything in a value that is not a list or a dict."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, (dict, list)):
        for part in value.values() if isinstance(value, dict) else value:
            if type(part) is float:  # An embedding has many, and a call for each is slow.
                yield part
            else:
                yield from leaves(part)
    else:
        yield value


def has_nan(value: Any) -> bool:
    return any(isinstance(leaf, float) and math.isnan(leaf) for leaf in leaves(value))
