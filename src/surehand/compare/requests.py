"""The samples to compare on, and the request body that each becomes on a route."""

from __future__ import annotations

import base64
import enum
import json
import mimetypes
from pathlib import Path
from typing import Any, NamedTuple

from surehand.core.errors import SetupError, quote
from surehand.core.protocol.messages import JSON, Part
from surehand.evaluation.samples import MAX_BYTES, MAX_ITEMS, files_under, read_samples

_TEXT = "text/plain; charset=utf-8"


class Route(enum.Enum):
    """A kind of inference route, and its path for the model {}."""

    PREDICTIONS = "/predictions/{}"
    V1 = "/v1/models/{}:predict"
    V2 = "/v2/models/{}/infer"


class Input(NamedTuple):
    place: str
    """Where the user finds it: a line's number or a file's name."""
    value: Any
    """A line's text or JSON, or a whole file as a `Part`."""


def read_inputs(path: Path, column: str | None = None) -> list[Input]:
    """Read a file as `tune` does, or take each file under a folder as one request."""
    if not path.is_dir():
        samples = read_samples(path, column, needs_two=False)
        return [Input(f"line {sample.line}", sample.item) for sample in samples]
    inputs: dict[bytes, Input] = {}
    room = MAX_BYTES
    for name in files_under(path, column)[:MAX_ITEMS]:
        with (path / name).open("rb") as file:
            content = file.read(room + 1)
        if (room := room - len(content)) < 0:
            raise SetupError(f"The files in {path} are over {MAX_BYTES:,} bytes. Give fewer.")
        kind, compression = mimetypes.guess_type(path / name)
        part = Part(content, kind if kind and not compression else "application/octet-stream")
        inputs.setdefault(content, Input(str(name), part))
    if not inputs:
        raise SetupError(f"{path} has no files. Put one request's body in each.")
    return list(inputs.values())


def body_of(sample: Input, route: Route, lists_are_items: bool, content_type: str | None) -> Part:
    """Write the request for one sample. One that is already a whole request is left as it is.

    On /predictions, a `Handler` takes a list as many items. With `lists_are_items`, a list is
    wrapped so that it stays the one item that it is to `tune`.
    """
    value = sample.value
    if isinstance(value, Part):
        is_whole = route is Route.PREDICTIONS or value.content_type == JSON
        body = value if is_whole else _in_envelope(sample, route)
    elif route is not Route.PREDICTIONS:
        is_whole = isinstance(value, dict) and ("instances" in value or "inputs" in value)
        body = _as_json(value) if is_whole else _in_envelope(sample, route)
    elif isinstance(value, str):
        body = Part(value.encode(errors="replace"), _TEXT)
    elif isinstance(value, list) and lists_are_items:
        body = _in_envelope(sample, Route.V1)
    else:
        body = _as_json(value)
    return body if content_type is None else Part(body.content, content_type)


def _in_envelope(sample: Input, route: Route) -> Part:
    value = sample.value
    if route is Route.V1:
        if isinstance(value, Part):
            value = {"b64": base64.b64encode(value.content).decode()}
        return _as_json({"instances": [value]})
    if not isinstance(value, str):
        raise SetupError(
            f"The sample at {quote(sample.place)} cannot go to an /infer route, which needs a "
            'tensor\'s name and type. Write each sample as a whole request: {"inputs": [...]}.'
        )
    tensor = {"name": "input", "shape": [1], "datatype": "BYTES", "data": [value]}
    return _as_json({"inputs": [tensor]})


def _as_json(value: Any) -> Part:
    return Part(json.dumps(value).encode(), JSON)
