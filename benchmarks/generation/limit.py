"""What limits a generator on this CPU, in one process with no server.

It records the passes that the benchmark's 32 prompts take, and then times only their matrix
products. The CPU's limit gives each product the longer of its reading and its arithmetic.
"""

from __future__ import annotations

import argparse
import time
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple
from unittest import mock

import numpy as np
import torch

from benchmarks.generation.callers import CALLERS
from benchmarks.generation.models import MODELS, NEW_TOKENS, Model, split_prompts
from surehand import TextGenerator, TextToText
from surehand.core.acceleration.onnx_graph import Graph
from surehand.models.huggingface.generator_speed import onnx_copy_of
from surehand.repository.hub import download
from surehand.testing import Client

_BYTES = {"float32": 4, "int8": 1}
_REPEATS = 3


def seconds_of(run: Callable[[], object]) -> float:
    started = time.perf_counter()
    run()
    return time.perf_counter() - started


class Products:
    """Some linear layers in ONNX Runtime, with nothing between them."""

    def __init__(self, layers: list[Any], precision: str) -> None:
        graph = Graph(is_int8=precision == "int8")
        outputs = [graph.linear(graph.input(str(each.in_features)), each) for each in layers]
        self._session = graph.session(outputs[-1])
        self._widths = {each.in_features for each in layers}
        self.weights = sum(each.weight.numel() for each in layers)
        self.precision = precision

    def seconds(self, rows: int) -> float:
        inputs = {str(width): np.ones((rows, width), np.float32) for width in self._widths}
        return seconds_of(partial(self._session.run, None, inputs))


class Machine(NamedTuple):
    weights_read_per_second: float
    products_per_second: float

    @classmethod
    def measured(cls, precision: str) -> Machine:
        memory = torch.ones(2**27)  # This is far larger than any cache.
        reading = min(seconds_of(memory.sum) for _ in range(5))
        products = Products([torch.nn.Linear(1024, 3072, bias=False)] * 4, precision)
        multiplying = min(products.seconds(256) for _ in range(10))
        weights = memory.nbytes / _BYTES[precision]
        return cls(weights / reading, 256 * products.weights / multiplying)

    def seconds(self, weights: int, rows: int) -> float:
        return weights * max(1 / self.weights_read_per_second, rows / self.products_per_second)


def load(model: Model, runtime: str, precision: str) -> Client[Any]:
    class Counting(TextGenerator if model.is_decoder else TextToText):
        examples = ()

        def postprocess(self, result: Any) -> int:
            start = len(result.prompt.tokens["input_ids"]) if model.is_decoder else 1
            return len(result.sequences[0]) - start

    settings = {"runtime": runtime, "precision": precision, "max_batch_size": CALLERS}
    options = {"max_new_tokens_limit": NEW_TOKENS}
    return Client(Counting, download(model.id), device="cpu", options=options, **settings)


def products_of(network: Any, precision: str) -> dict[str, Products]:
    """An encoder's pass also makes the keys and values of cross-attention.

    Greedy decoding reads the head in int8, whatever the precision.
    """
    groups: dict[str, list[Any]] = {}
    for name, layer in network.named_modules():
        if isinstance(layer, torch.nn.Linear):
            is_cross = name.endswith(("EncDecAttention.k", "EncDecAttention.v"))
            part = "encoder" if is_cross or name.startswith("encoder") else "decoder"
            groups.setdefault("head" if name == "lm_head" else part, []).append(layer)
    return {
        part: Products(layers, "int8" if part == "head" else precision)
        for part, layers in groups.items()
    }


def passes_taken(client: Client[Any], prompts: list[str]) -> tuple[int, list[tuple[str, int]]]:
    """Return the number of new tokens, and the rows that each part of the network is given."""
    passes = onnx_copy_of(client.handler, client.handler.model).passes
    read, extend, taken = passes.read, passes.extend, []

    def recorded_read(rows: list[Any], limit: int) -> Any:
        if passes.has_encoder:
            taken.append(("encoder", sum(len(row.source) for row in rows)))
        else:
            taken.extend([("decoder", sum(len(row.tokens) for row in rows)), ("head", len(rows))])
        return read(rows, limit)

    def recorded_extend(batch: Any, part: slice) -> Any:
        taken.extend((name, len(batch.rows[part])) for name in ("decoder", "head"))
        return extend(batch, part)

    with mock.patch.multiple(passes, read=recorded_read, extend=recorded_extend):
        return sum(client.predict(prompts)), taken


def speeds(model: Model, precision: str, products: dict[str, Products]) -> dict[str, float]:
    """Return tokens a second. Each figure is the best of several, which are taken in turn."""
    prompts, _ = split_prompts(model, 2 * CALLERS, 0)
    in_onnx, in_torch = (load(model, runtime, precision) for runtime in ("onnx", "eager"))
    tokens, taken = passes_taken(in_onnx, prompts)

    def limit() -> float:
        machines = {each: Machine.measured(each) for each in {precision, "int8"}}
        return tokens / sum(
            machines[products[part].precision].seconds(products[part].weights, rows)
            for part, rows in taken
        )

    def through(client: Client[Any]) -> float:
        started = time.perf_counter()
        return sum(client.predict(prompts)) / (time.perf_counter() - started)

    measures = {
        "The CPU's limit": limit,
        "The products alone": lambda: tokens / sum(products[p].seconds(n) for p, n in taken),
        "Steps in ONNX Runtime": partial(through, in_onnx),
        "Steps in torch": partial(through, in_torch),
    }
    rounds = [[measure() for measure in measures.values()] for _ in range(_REPEATS)]
    return dict(zip(measures, map(max, zip(*rounds))))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    columns = {}
    for name in parser.parse_args().models:
        network = load(MODELS[name], "eager", "float32").handler.model
        for precision in _BYTES:
            products = products_of(network, precision)
            columns[f"{name}, {precision}"] = speeds(MODELS[name], precision, products)
    print(f"| Tokens a second | {' | '.join(columns)} |\n|---{'|---' * len(columns)}|")
    for title in next(iter(columns.values())):
        print(f"| {title} | {' | '.join(f'{each[title]:,.0f}' for each in columns.values())} |")


if __name__ == "__main__":
    main()
