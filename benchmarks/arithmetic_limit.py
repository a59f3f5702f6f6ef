"""How many texts a second this CPU's matrix multiplication allows, beside what surehand reaches."""

from __future__ import annotations

import argparse
import statistics
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import onnxruntime
import torch
from measuring import MODEL, cpu_name, read_texts
from onnx import TensorProto, helper, numpy_helper

from surehand import TextClassifier
from surehand.core.acceleration.backends import unsupported_reason
from surehand.core.acceleration.packed_linear import pack_linear_layers
from surehand.core.settings import Settings
from surehand.repository.hub import download
from surehand.testing import Client

ROWS, INPUTS, OUTPUTS, PRODUCTS = 512, 768, 3072, 10
"""The widest of the model's layers, with nothing around it and its weights in cache."""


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


INT8 = {"runtime": "onnx", "precision": "int8"}
ARITHMETIC = {
    "float32": ({}, partial(torch_product, torch.float32)),
    "bfloat16": ({"precision": "bfloat16"}, partial(torch_product, torch.bfloat16)),
    "ONNX int8": (INT8, int8_product),
    "ONNX int8, close_calls 1": ({**INT8, "close_calls": 1}, int8_product),
}


def operations(client: Client[TextClassifier], texts: list[str]) -> float:
    """In the linear layers. The last needs every token only for its keys and values."""
    config = client.handler.model.config
    tokens = sum(map(len, client.handler.tokenizer(texts)["input_ids"]))
    square = config.dim**2
    layer = 4 * square + 2 * config.dim * config.hidden_dim
    every_row = (config.n_layers - 1) * layer + 2 * square
    return float(2 * (tokens * every_row + len(texts) * (layer - 2 * square)))


def seconds(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--texts", type=Path)
    parser.add_argument("--count", type=int, default=256, help="texts in each round")
    parser.add_argument("--rounds", type=int, default=7)
    options = parser.parse_args()
    texts = read_texts(options.texts, options.count)
    print(f"{cpu_name()}; medians of {options.rounds} interleaved rounds\n")
    print("| | One layer alone, GOP/s | GOP a text | Limit, texts/s | surehand | Of the limit |")
    print("|---" * 6 + "|")
    for name, (settings, make_product) in ARITHMETIC.items():
        if problem := unsupported_reason(Settings(**settings), "cpu"):
            print(f"| {name} | {problem} | | | | |")
            continue
        client = Client(TextClassifier, download(MODEL), device="cpu", **settings)
        client.predict(texts[:16])
        product, rates, speeds = make_product(), [], []
        for _ in range(options.rounds):
            # The quickest, so that the limit errs on the high side.
            quickest = min(seconds(product) for _ in range(PRODUCTS))
            rates.append(2 * ROWS * INPUTS * OUTPUTS / quickest)
            speeds.append(len(texts) / seconds(partial(client.predict, texts)))
        rate, speed = statistics.median(rates), statistics.median(speeds)
        each = operations(client, texts) / len(texts)
        cells = f"{rate / 1e9:.0f} | {each / 1e9:.2f} | {rate / each:.0f} | {speed:.0f}"
        print(f"| {name} | {cells} | {speed * each / rate:.0%} |", flush=True)


if __name__ == "__main__":
    main()
