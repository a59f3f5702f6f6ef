"""How many texts a second this CPU's matrix multiplication allows, beside what surehand reaches."""

from __future__ import annotations

import argparse
import statistics
import time
from collections.abc import Callable
from pathlib import Path

import torch
from measuring import MODEL, cpu_name, read_texts

from surehand import TextClassifier, accelerate
from surehand.archive.hub import download
from surehand.runtimes.packed_linear import pack_linear_layers
from surehand.runtimes.plan import Plan, following
from surehand.settings import Settings
from surehand.testing import Client

ARITHMETIC = {"float32": {}, "ONNX int8": {"runtime": "onnx", "precision": "int8"}}
ROWS, PRODUCTS = 512, 20


def operations(client: Client[TextClassifier], texts: list[str]) -> float:
    """In the linear layers. The last needs every token only for its keys and values."""
    config = client.handler.model.config
    tokens = sum(map(len, client.handler.tokenizer(texts)["input_ids"]))
    square = config.dim**2
    layer = 4 * square + 2 * config.dim * config.hidden_dim
    every_row = (config.n_layers - 1) * layer + 2 * square
    return float(2 * (tokens * every_row + len(texts) * (layer - 2 * square)))


def one_layer(settings: dict[str, str]) -> Callable[[], object]:
    """The widest of the model's layers, with nothing around it and its weights in cache."""
    layer, rows = torch.nn.Linear(768, 3072).eval(), torch.randn(ROWS, 768)
    with following(Plan(Settings(**settings))):
        fast = accelerate(torch.nn.Sequential(layer), rows)
    pack_linear_layers(layer)
    return torch.inference_mode()(lambda: [fast(rows).shape for _ in range(PRODUCTS)])


def seconds(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--texts", type=Path)
    parser.add_argument("--rounds", type=int, default=7)
    options = parser.parse_args()
    texts = read_texts(options.texts, 128)
    print(f"{cpu_name()}; medians of {options.rounds} interleaved rounds\n")
    print("| | One layer alone, GOP/s | GOP a text | Limit, texts/s | surehand | Of the limit |")
    print("|---" * 6 + "|")
    for name, settings in ARITHMETIC.items():
        client, layer = Client(TextClassifier, download(MODEL), **settings), one_layer(settings)
        rates, speeds = [], []
        for _ in range(options.rounds):
            rates.append(2 * ROWS * 768 * 3072 * PRODUCTS / seconds(layer))
            speeds.append(len(texts) / seconds(lambda client=client: client.predict(texts)))
        rate, speed = statistics.median(rates), statistics.median(speeds)
        each = operations(client, texts) / len(texts)
        cells = f"{rate / 1e9:.0f} | {each / 1e9:.2f} | {rate / each:.0f} | {speed:.0f}"
        print(f"| {name} | {cells} | {speed * each / rate:.0%} |")


if __name__ == "__main__":
    main()
