"""How many items a second a model would answer if it did nothing but its matrix products."""

from __future__ import annotations

import timeit
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
import torch
from onnx import TensorProto, helper, numpy_helper

import surehand
from benchmarks.peers.peer_model import QUERY
from surehand.core.acceleration.backends import unsupported_reason
from surehand.core.acceleration.packed_linear import pack_linear_layers
from surehand.core.settings import Settings

ROWS, INPUTS, OUTPUTS = 512, 768, 3072
"""The widest layer of a base-size encoder, with nothing around it and its weights in cache."""
_PRODUCTS = 40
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
    products = {"float32": torch_product(torch.float32), "int8": int8_product()}
    if not unsupported_reason(Settings(precision="bfloat16"), "cpu"):
        products["bfloat16"] = torch_product(torch.bfloat16)
    # The quickest call counts, so that the limit errs on the high side.
    quickest = {
        name: min(timeit.repeat(run, number=1, repeat=_PRODUCTS)) for name, run in products.items()
    }
    return {name: 2 * ROWS * INPUTS * OUTPUTS / took / each for name, took in quickest.items()}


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


def int8_product() -> Callable[[], object]:
    """ONNX Runtime's kernel, on rows that are whole numbers already."""
    random, domain = np.random.default_rng(0), "com.microsoft"
    constants = {"weight": random.integers(-63, 64, (INPUTS, OUTPUTS), np.int8)}
    constants["one"] = np.array(1, np.float32)
    inputs = ["rows", "weight", "one", "one"]
    graph = helper.make_graph(
        [helper.make_node("MatMulIntegerToFloat", inputs, ["sums"], domain=domain)],
        "product",
        [helper.make_tensor_value_info("rows", TensorProto.UINT8, (ROWS, INPUTS))],
        [helper.make_tensor_value_info("sums", TensorProto.FLOAT, (ROWS, OUTPUTS))],
        [numpy_helper.from_array(value, name) for name, value in constants.items()],
    )
    opsets = [helper.make_opsetid("", 20), helper.make_opsetid(domain, 1)]
    model = helper.make_model(graph, opset_imports=opsets, ir_version=9)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    options.add_session_config_entry("session.force_spinning_stop", "1")
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    return partial(session.run, None, {"rows": random.integers(0, 256, (ROWS, INPUTS), np.uint8)})
