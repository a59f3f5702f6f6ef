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
from itertools import cycle, islice
from pathlib import Path
from statistics import median
from typing import Any

import datasets
import torch
from simpletransformers.classification import ClassificationModel

from surehand import SimpleClassifier
from surehand.testing import Client

MODEL = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
POOL = "use_multiprocessing_for_evaluation"
DEFAULTS = {POOL: True, "eval_batch_size": 100}
CANDIDATES = [{POOL: pool, "eval_batch_size": size} for pool in (False, True) for size in (8, 32)]
SAMPLE_SIZE = 32
SINGLE_ROUNDS = 15

Predict = Callable[[list[str]], list[str]]


def read_texts(path: Path, count: int) -> list[str]:
    """Repeated if there are too few. Neither side caches."""
    lines = (line.partition("\t")[0].strip() for line in path.read_text().splitlines())
    texts = [line for line in lines if line]
    if not texts:
        sys.exit(f"{path} has no texts.")
    return list(islice(cycle(texts), count))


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


def compare(title: str, handler: Predict, wrapper: Any, requests: list[list[str]]) -> None:
    """Each request goes to the wrapper in both settings, and to the handler before each."""
    tuned = fastest_args(wrapper, requests[0][:SAMPLE_SIZE], rounds=min(3, len(requests)))
    settings = {"defaults": DEFAULTS, "tuned": tuned}
    seconds: dict[str, list[float]] = {name: [] for name in ("handler", *settings)}
    for texts in requests:
        for name, args in settings.items():
            ours, our_labels = timed(handler, texts)
            theirs, their_labels = timed(wrapper_with(wrapper, args), texts)
            if our_labels != their_labels:
                sys.exit(f"The labels differ from the wrapper's ({name}).")
            seconds["handler"].append(ours)
            seconds[name].append(theirs)
    own = median(seconds["handler"])
    print(f"\n{title}, same labels\n  {'SimpleClassifier':18}{own * 1000:10,.1f} ms")
    for name, args in settings.items():
        other = median(seconds[name])
        how = f"pool {'on' if args[POOL] else 'off'}, eval_batch_size {args['eval_batch_size']}"
        print(f"  wrapper, {name:9}{other * 1000:10,.1f} ms {other / own:6.1f}x  ({how})")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    default_texts = Path(__file__).resolve().parents[1] / "demo" / "sentences.txt"
    parser.add_argument("--texts", type=Path, default=default_texts, help="one on each line")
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
        print(f"{torch.get_num_threads()} CPU threads, {tokens / len(texts):.1f} tokens a text")
        compare("One text (median)", handler, wrapper, [[text] for text in texts[:SINGLE_ROUNDS]])
        compare(f"{len(texts):,} texts", handler, wrapper, [texts])


if __name__ == "__main__":
    main()
