"""How many items a second a model would answer if it did nothing but its matrix products."""

from __future__ import annotations

import timeit
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from onnx import TensorProto, helper, numpy_helper

import surehand
from benchmarks.peers.peer_model import QUERY
from surehand.core.acceleration.backends import unsupported_reason
from surehand.core.acceleration.onnx_sessions import CONTRIB, open_session, session_options
from surehand.core.acceleration.packed_linear import pack_linear_layers
from surehand.core.settings import Settings

ROWS, INPUTS, OUTPUTS = 512, 768, 3072
"""The widest layer of a base-size encoder, with nothing around it and its weights in cache."""
_ROUNDS, _PRODUCTS = 4, 20
_HANDLERS = {
    "classifier": "TextClassifier",
    "simple classifier": "SimpleClassifier",
    "embedder": "Embedder",
    "reranker": "Reranker",
    "image classifier": "ImageClassifier",
}


def limits(task: str, folder: Path, items: list[str]) -> dict[str, float]:
    """Return the limit for each precision that this CPU has."""
    each = operations(task, folder, items) / len(items)
    products = [("float32", torch_product(torch.float32))]
    products += [("float32", float32_product()), ("int8", int8_product())]
    if not unsupported_reason(Settings(precision="bfloat16"), "cpu"):
        products.append(("bfloat16", torch_product(torch.bfloat16)))
    # The quickest call in either runtime counts, so that the limit errs on the high side.
    seconds = defaultdict(list)
    for name, run in products * _ROUNDS:
        seconds[name] += timeit.repeat(run, number=1, repeat=_PRODUCTS)
    return {name: 2 * ROWS * INPUTS * OUTPUTS / min(took) / each for name, took in seconds.items()}


def operations(task: str, folder: Path, items: list[str]) -> int:
    """Count the additions and multiplications in surehand's linear layers and convolutions."""
    client = surehand.Client(getattr(surehand, _HANDLERS[task]), folder, device="cpu")
    counts = []

    def count(layer: Any, _: Any, output: Any) -> None:
        if isinstance(layer, (torch.nn.Linear, torch.nn.Conv2d)):
            counts.append(2 * output.numel() * layer.weight[0].numel())

    given = [[QUERY, each] for each in items] if task == "reranker" else items
    client.predict(given[:2])  # The first chunk of several texts also runs a test of padding.
    with torch.nn.modules.module.register_module_forward_hook(count):
        client.predict(given)
    return sum(counts)


def torch_product(dtype: torch.dtype) -> Callable[[], object]:
    layer = torch.nn.Linear(INPUTS, OUTPUTS, dtype=dtype)
    pack_linear_layers(layer)
    return torch.inference_mode()(partial(layer, torch.randn(ROWS, INPUTS, dtype=dtype)))


def float32_product() -> Callable[[], object]:
    random = np.random.default_rng(0)
    weight = random.standard_normal((INPUTS, OUTPUTS), np.float32)
    rows = random.standard_normal((ROWS, INPUTS), np.float32)
    node = helper.make_node("MatMul", ["rows", "weight"], ["sums"])
    return _onnx_product(node, rows, weight=weight)


def int8_product() -> Callable[[], object]:
    """The rows are whole numbers already."""
    random = np.random.default_rng(0)
    weight = random.integers(-63, 64, (INPUTS, OUTPUTS), np.int8)
    rows = random.integers(0, 256, (ROWS, INPUTS), np.uint8)
    inputs = ["rows", "weight", "one", "one"]
    node = helper.make_node("MatMulIntegerToFloat", inputs, ["sums"], domain=CONTRIB)
    return _onnx_product(node, rows, weight=weight, one=np.array(1, np.float32))


def _onnx_product(node: Any, rows: Any, **constants: Any) -> Callable[[], object]:
    kind = helper.np_dtype_to_tensor_dtype(rows.dtype)
    graph = helper.make_graph(
        [node],
        "product",
        [helper.make_tensor_value_info("rows", kind, rows.shape)],
        [helper.make_tensor_value_info("sums", TensorProto.FLOAT, (ROWS, OUTPUTS))],
        [numpy_helper.from_array(value, name) for name, value in constants.items()],
    )
    opsets = [helper.make_opsetid("", 20), helper.make_opsetid(CONTRIB, 1)]
    model = helper.make_model(graph, opset_imports=opsets, ir_version=9)
    session = open_session(model.SerializeToString(), session_options(torch.get_num_threads()))
    return partial(session.run, None, {"rows": rows})
