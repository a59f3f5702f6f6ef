"""SimpleClassifier against the wrapper's own `predict`, on DistilBERT's SST-2 weights.

    python benchmarks/simpletransformers_speed.py [--texts FILE] [--count N]

The wrapper is timed with its defaults, and tuned: the fastest of its pool and batch settings on a
sample of the texts. Both keep max_seq_length at 128, since lowering it would cut longer texts.
"""

from __future__ import annotations

import argparse
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median
from typing import Any

import datasets
from measuring import MODEL, cpu_name, read_texts
from simpletransformers.classification import ClassificationModel

from surehand import SimpleClassifier
from surehand.testing import Client

POOL = "use_multiprocessing_for_evaluation"
DEFAULTS = {POOL: True, "eval_batch_size": 100}
CANDIDATES = [{POOL: pool, "eval_batch_size": size} for pool in (False, True) for size in (8, 32)]
SAMPLE_SIZE = 32
SINGLES = 40

Predict = Callable[[list[str]], list[str]]


def wrapper_with(wrapper: Any, args: dict[str, Any]) -> Predict:
    def predict(texts: list[str]) -> list[str]:
        wrapper.args.update_from_dict(args)
        return [str(label) for label in wrapper.predict(texts)[0]]

    return predict


def timed(predict: Predict, texts: list[str]) -> tuple[float, list[str]]:
    started = time.perf_counter()
    labels = predict(texts)
    return time.perf_counter() - started, labels


def fastest_args(wrapper: Any, texts: list[str], rounds: int) -> dict[str, Any]:
    def seconds(args: dict[str, Any]) -> float:
        return median(timed(wrapper_with(wrapper, args), texts)[0] for _ in range(rounds))

    return min(CANDIDATES, key=seconds)


def compare(
    title: str, handler: Predict, wrapper: Any, requests: list[list[str]], rounds: int
) -> None:
    """In each round, each contender answers every request.

    They do not alternate by request: after the wrapper's fork, whoever runs next pays for the
    page faults.
    """
    tuned = fastest_args(wrapper, requests[0][:SAMPLE_SIZE], rounds=min(3, len(requests)))
    settings = {"defaults": DEFAULTS, "tuned": tuned}
    contenders = {
        "handler": handler,
        **{name: wrapper_with(wrapper, args) for name, args in settings.items()},
    }
    medians: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(rounds):
        labels = {}
        for name, predict in contenders.items():
            seconds, labels[name] = zip(*(timed(predict, texts) for texts in requests))
            medians[name].append(median(seconds) * 1000)
            if labels[name] != labels["handler"]:
                sys.exit(f"The labels differ from the wrapper's ({name}).")
    print(f"\n{title}: the same labels; median and range of {rounds} rounds")
    for name, each in medians.items():
        ratio = median(each) / median(medians["handler"])
        spread = f"({min(each):,.1f} to {max(each):,.1f})"
        print(f"  {name:9}{median(each):10,.1f} ms {spread} {ratio:5.1f}x {settings.get(name, '')}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--texts", type=Path, help="one on each line")
    parser.add_argument("--count", type=int, default=1000, help="texts in the large request")
    arguments = parser.parse_args()
    texts = read_texts(arguments.texts, arguments.count)

    datasets.disable_progress_bars()
    wrapper = ClassificationModel("distilbert", MODEL, args={"silent": True}, use_cuda=False)
    with tempfile.TemporaryDirectory() as folder:
        wrapper.save_model(folder, model=wrapper.model)
        # This also makes forks safe, without which the wrapper's pool would hang above 32 texts.
        client = Client(SimpleClassifier, folder, device="cpu")

        def handler(texts: list[str]) -> list[str]:
            return [answer["label"] for answer in client.predict(texts)]

        tokens = sum(map(len, wrapper.tokenizer(texts, truncation=True)["input_ids"]))
        print(f"{cpu_name()}; {tokens / len(texts):.1f} tokens a text")
        singles = [[text] for text in texts[:SINGLES]]
        compare("One text", handler, wrapper, singles, rounds=5)
        compare(f"{len(texts):,} texts", handler, wrapper, [texts], rounds=1)


if __name__ == "__main__":
    main()
