"""What the classifier would gain in ONNX int8 if confident texts left after an early layer.

surehand does not do this. A linear probe after each layer is fitted to the model's own logit margin
on a quarter of the texts, which is what `surehand tune` searches with. The rest are judged.
"""

from __future__ import annotations

import argparse
import random
import statistics
import time
from pathlib import Path
from typing import Any

import torch
from measuring import MODEL, cpu_name, read_texts
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from surehand.core.acceleration.accelerate import accelerate_for
from surehand.core.acceleration.attention import Layout
from surehand.core.acceleration.bert_layers import BertLayers
from surehand.core.acceleration.plan import AccelerationPlan, use_plan
from surehand.core.settings import Settings
from surehand.repository.hub import download

EXITS = (1, 2, 3, 4)
CHUNK_TOKENS = 448
RIDGE = 1000
CAUTIONS = (1.6, 1.8)
"""A text leaves when its predicted margin is this many times the probe's leave-one-out error."""


def features(rows: Any, layout: Layout) -> Any:
    """Each text's first token, and the mean of its tokens."""
    texts = layout.positions // layout.slots.shape[1]
    sums = rows.new_zeros(len(layout.slots), rows.shape[1]).index_add_(0, texts, rows)
    return torch.cat([rows[layout.slots[:, 0]], sums / texts.bincount()[:, None]], 1)


def fit(inputs: Any, margins: Any) -> tuple[Any, Any, float]:
    """Return a ridge regression's weights, its intercept and its leave-one-out error."""
    mean, spread = inputs.mean(0), inputs.std(0) + 1e-3
    scaled = ((inputs - mean) / spread).double()
    inverse = torch.linalg.inv(scaled @ scaled.T + RIDGE * torch.eye(len(scaled)))
    dual = inverse @ (margins - margins.mean()).double()
    errors = dual / (inverse.diagonal() - 1 / (len(scaled) * RIDGE))
    weights = (scaled.T @ dual).float() / spread
    return weights, margins.mean() - mean @ weights, float(errors.square().mean().sqrt())


class Classifier:
    def __init__(self, example: list[str]) -> None:
        folder = download(MODEL)
        self.tokenizer = AutoTokenizer.from_pretrained(folder)
        self.network = AutoModelForSequenceClassification.from_pretrained(folder).eval()
        self.exact = BertLayers(self.network.base_model, first_only=True)
        arguments, self.stages = self.arguments(example), []
        with use_plan(AccelerationPlan(Settings(runtime="onnx", precision="int8"))):
            self.whole = accelerate_for(self.exact, [(arguments, {})])
            for start, stop in zip((0, *EXITS), (*EXITS, None)):
                stage = BertLayers(self.network.base_model, first_only=stop is None)
                stage.blocks = stage.blocks[start:stop]
                self.stages.append(accelerate_for(stage, [(arguments, {})]))
                arguments = stage(*arguments), *arguments[1:]

    def arguments(self, texts: list[str]) -> tuple[Any, ...]:
        tokens = self.tokenizer(texts, padding=True, truncation=True, return_tensors="pt")
        return self.exact.arguments(self.network.base_model, dict(tokens))

    def margins(self, rows: Any) -> Any:
        logits = self.network.classifier(self.network.pre_classifier(rows).relu())
        return logits[:, 1] - logits[:, 0]

    def fit_probes(self, texts: list[str]) -> list[tuple[Any, Any, float]]:
        rows, *layout = arguments = self.arguments(texts)
        margins, probes = self.margins(self.exact(*arguments)), []
        for stage in self.stages[:-1]:
            rows = stage(rows, *layout)
            probes.append(fit(features(rows, Layout(*layout)), margins))
        return probes

    def with_exits(self, arguments: Any, probes: list[Any], caution: float) -> Any:
        rows, layout = arguments[0], Layout(*arguments[1:])
        margins, left = torch.zeros(len(layout.slots)), torch.arange(len(layout.slots))
        for stage, (weights, intercept, error) in zip(self.stages, probes):
            rows = stage(rows, *layout)
            margins[left] = features(rows, layout) @ weights + intercept
            stays = margins[left].abs() < caution * error
            if not stays.any():
                return margins
            if not stays.all():
                rows, left = rows[stays[layout.positions // layout.slots.shape[1]]], left[stays]
                layout = Layout.of(layout.bias[stays, 0, 0] == 0, rows.dtype)
        margins[left] = self.margins(self.stages[-1](rows, *layout))
        return margins


def in_chunks(model: Classifier, texts: list[str]) -> list[list[str]]:
    chunks: list[list[str]] = [[]]
    for count, text in sorted((len(model.tokenizer(text)["input_ids"]), text) for text in texts):
        if (len(chunks[-1]) + 1) * count > CHUNK_TOKENS:
            chunks.append([])
        chunks[-1].append(text)
    return chunks


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--texts", type=Path)
    texts = read_texts(parser.parse_args().texts)
    random.Random(0).shuffle(texts)
    fitted, judged = texts[: len(texts) // 4], texts[len(texts) // 4 :]
    model = Classifier(fitted[:3])
    probes = model.fit_probes(fitted)
    chunks = [model.arguments(chunk) for chunk in in_chunks(model, judged)]
    singles = [model.arguments([text]) for text in judged[:200]]
    torch.set_num_threads(1)  # Its idle threads would spin on ONNX Runtime's cores.
    ways = {"No early exit": lambda each: model.margins(model.whole(*each))}
    for caution in CAUTIONS:
        ways[f"Caution {caution}"] = lambda each, at=caution: model.with_exits(each, probes, at)
    seconds: dict[str, list[float]] = {name: [] for name in ways}
    labels: dict[str, list[Any]] = {name: [] for name in ways}
    for arguments in (*chunks, *singles):
        for name, way in ways.items():
            started = time.perf_counter()
            labels[name].append(way(arguments) > 0)
            seconds[name].append(time.perf_counter() - started)
    count, plain = len(chunks), seconds["No early exit"]
    print(f"{cpu_name()}; fitted to {len(fitted)} texts\n")
    print(f"| | Speed for one text | Speed in bulk | Labels changed, of {len(judged)} |")
    print("|---|---|---|---|")
    for name in list(ways)[1:]:
        lone = statistics.median(plain[count:]) / statistics.median(seconds[name][count:])
        bulk = sum(plain[:count]) / sum(seconds[name][:count])
        changed = torch.cat(labels[name][:count]) != torch.cat(labels["No early exit"][:count])
        print(f"| {name} | {lone:.2f}x | {bulk:.2f}x | {int(changed.sum())} |")


if __name__ == "__main__":
    main()
