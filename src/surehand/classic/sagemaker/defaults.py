"""The functions that stand in for those that a script leaves out. They serve TorchScript.

Each imports torch itself, so that a script which defines them all does not wait for it.
"""

from __future__ import annotations

from pathlib import Path
from typing import Any

from surehand.classic.sagemaker import formats
from surehand.core.errors import SetupError, summarize
from surehand.core.protocol.bodies import media_type
from surehand.torchserve_files.sagemaker import WEIGHTS_ENDINGS


def model_fn(model_dir: str, context: Any) -> Any:
    import torch

    files = [path for path in Path(model_dir).iterdir() if path.suffix in WEIGHTS_ENDINGS]
    files = [path for path in files if path.name == "model.pt"] or files
    if len(files) != 1:
        raise SetupError(
            f"The model has {len(files)} .pt or .pth files, and no model_fn to load it. "
            "Name its TorchScript file model.pt, or define model_fn in code/inference.py."
        )
    try:
        return torch.jit.load(files[0], _device(context))  # type: ignore[no-untyped-call]
    except RuntimeError as error:
        raise SetupError(
            f"{files[0].name} did not load as TorchScript. For any other format, define model_fn "
            f"in code/inference.py. {summarize(error)}"
        ) from error


def input_fn(body: Any, content_type: str | None, context: Any) -> Any:
    import torch
    from numpy.lib.recfunctions import structured_to_unstructured

    array = formats.decode(body, content_type)
    if array.dtype.names:  # CSV that has both whole numbers and fractions is read as records.
        array = structured_to_unstructured(array)
    if array.dtype.kind not in "biufc":
        raise ValueError(
            "The body is not an array of numbers. Send lists of numbers as JSON, or rows of "
            "numbers as CSV, with commas and no header. For anything else, write an input_fn."
        )
    tensor = torch.from_numpy(array)
    is_text = media_type(content_type or "") in formats.TEXT_TYPES
    return (tensor.float() if is_text else tensor).to(_device(context))


def predict_fn(data: Any, model: Any, context: Any) -> Any:
    import torch

    device = _device(context)
    model = model.to(device)
    model.eval()
    with torch.no_grad():
        return model(data.to(device))


def output_fn(prediction: Any, accept: str) -> str | bytes:
    import torch

    if type(prediction) is torch.Tensor:
        prediction = prediction.tolist()
    for kind in formats.parse_accept(accept):
        if media_type(kind) in formats.ANSWER_TYPES:
            return formats.encode(prediction, kind)
    raise formats.UnsupportedFormatError(accept)


def _device(context: Any) -> str:
    gpu = context.system_properties["gpu_id"]
    return "cpu" if gpu is None else f"cuda:{gpu}"
