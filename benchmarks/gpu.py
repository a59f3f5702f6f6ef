"""Texts a second on a GPU, beside a stock padded loop, in each precision.

The model has DistilBERT's shape and random weights, so nothing is downloaded. The stock loop
tokenises, pads and classifies texts in the order of their arrival, at whichever batch size is
fastest. surehand runs with its default chunks, in one worker process. Every measurement lasts a
fixed time, so the whole run takes about three minutes on any GPU.
"""

from __future__ import annotations

import argparse
import asyncio
import itertools
import pkgutil
import random
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import tokenizers
import torch
import transformers

from benchmarks.measuring import cell, cpu_name, in_turn, read_texts
from surehand.core.engine.loading import ModelSpec
from surehand.core.model_config import ModelConfig
from surehand.workers.launch import in_processes
from surehand.workers.pool import WorkerPool

PRECISIONS = ("float32", "tf32", "bfloat16", "float16")
BATCH_SIZES = (16, 32, 64, 128, 256, 512, 1024)
CALLERS, REQUEST_TEXTS = 16, 64
TINY = {"dim": 16, "hidden_dim": 32, "n_layers": 1, "n_heads": 2}

Classify = Callable[[list[str]], Any]


def workloads() -> dict[str, list[str]]:
    sentences, chance = read_texts(None), random.Random(0)
    lengths = [min(24, 1 + int(chance.expovariate(0.25))) for _ in range(4096)]
    return {
        "one sentence": chance.choices(sentences, k=4096),
        "1 to 24 sentences": [" ".join(chance.choices(sentences, k=each)) for each in lengths],
    }


def save_model(folder: Path, sizes: dict[str, int]) -> None:
    pieces = tokenizers.BertWordPieceTokenizer()
    pieces.train_from_iterator(read_texts(None), min_frequency=1, show_progress=False)
    words = transformers.DistilBertTokenizer(vocab=pieces.get_vocab(), model_max_length=512)
    words.save_pretrained(folder)
    torch.manual_seed(0)
    config = transformers.DistilBertConfig(**sizes)
    transformers.DistilBertForSequenceClassification(config).save_pretrained(folder)


def stock_classifier(folder: Path, tokenize: Classify, device: str, precision: str) -> Classify:
    torch.set_float32_matmul_precision("high" if precision == "tf32" else "highest")
    dtype = getattr(torch, precision, torch.float32)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(folder, dtype=dtype)
    model.to(device)

    @torch.inference_mode()
    def classify(texts: list[str]) -> list[dict[str, Any]]:
        logits = model(**tokenize(texts).to(device)).logits
        scores, labels = logits.float().softmax(-1).max(-1)
        return [
            {"label": model.config.id2label[label], "score": score}
            for label, score in zip(labels.tolist(), scores.tolist())
        ]

    return classify


def batches(texts: list[str], size: int) -> Iterator[list[str]]:
    return itertools.cycle([texts[at : at + size] for at in range(0, len(texts), size)])


def loop_rate(run: Classify, texts: list[str], size: int, seconds: float) -> float:
    source, count = batches(texts, size), 0
    run(next(source))
    started = time.perf_counter()
    while time.perf_counter() - started < seconds:
        run(next(source))
        count += size
    return count / (time.perf_counter() - started)


def best_batch_size(run: Classify, texts: list[str], seconds: float) -> int:
    rates: dict[int, float] = {}
    with suppress(torch.OutOfMemoryError):
        for size in BATCH_SIZES:
            rates[size] = loop_rate(run, texts, size, seconds)
            if rates[size] < 0.8 * max(rates.values()):
                break  # Larger batches only add padding, and take long to measure.
    torch.cuda.empty_cache()
    return max(rates, key=rates.__getitem__)


async def pool_rate(pool: WorkerPool, texts: list[str], seconds: float) -> float:
    source, started = batches(texts, REQUEST_TEXTS), time.perf_counter()

    async def call() -> int:
        count = 0
        while time.perf_counter() - started < seconds:
            count += len(await pool.submit(next(source)))
        return count

    counts = await asyncio.gather(*(call() for _ in range(CALLERS)))
    return sum(counts) / (time.perf_counter() - started)


async def compare(folder: Path, precision: str, device: str, seconds: float, rounds: int) -> None:
    """Print a row for each workload."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    tokenize = partial(tokenizer, padding=True, truncation=True, return_tensors="pt")
    stock = stock_classifier(folder, tokenize, device, precision)
    # With so long a timeout, no request is refused after a slow first chunk.
    settings = {"device": device, "workers": 1, "precision": precision, "timeout": 86_400}
    config = ModelConfig(settings, {})
    handler = partial(pkgutil.resolve_name, "surehand:TextClassifier")
    launch = in_processes(ModelSpec(handler, folder, config), folder)
    async with WorkerPool("model", launch, config.settings) as pool:
        fallback = (await pool.loaded()).fallback
        for name, texts in workloads().items():
            sample = texts[:REQUEST_TEXTS]
            pairs = zip(await pool.submit(sample), stock(sample))
            gap = max(abs(ours["score"] - theirs["score"]) for ours, theirs in pairs)
            size = best_batch_size(stock, texts, seconds / 3)
            await pool_rate(pool, texts, seconds / 3)
            rates: dict[str, list[float]] = {"stock": [], "surehand": []}
            for number in range(rounds):
                for side in in_turn(list(rates), number):
                    rates[side].append(
                        loop_rate(stock, texts, size, seconds)
                        if side == "stock"
                        else await pool_rate(pool, texts, seconds)
                    )
            ratios = [ours / theirs for theirs, ours in zip(*rates.values())]
            tokenising = loop_rate(tokenize, texts, size, seconds / 3)
            print(
                f"| {name} | {precision} | {cell(rates['surehand'], 0)} | {cell(rates['stock'], 0)}"
                f" | {size} | {cell(ratios, 2)} | {tokenising:,.0f} | {gap:.0e} | {fallback} |"
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rehearse", action="store_true", help="run a tiny model on the CPU")
    is_rehearsal = parser.parse_args().rehearse
    if not is_rehearsal and not torch.cuda.is_available():
        raise SystemExit(f"torch {torch.__version__} finds no GPU here, so nothing was measured.")
    device, seconds, rounds = ("cpu", 0.03, 1) if is_rehearsal else ("cuda:0", 1.2, 3)
    gpu = "A rehearsal on the CPU" if is_rehearsal else torch.cuda.get_device_name()
    print(f"{gpu}; {cpu_name()}; torch {torch.__version__}\n")
    transformers.logging.disable_progress_bar()
    print(
        "| Texts | Precision | surehand, texts/s | Stock loop, texts/s | Its batch size | Ratio "
        "| Its tokenising alone, texts/s | Largest gap in score | Note |\n" + "|---" * 9 + "|"
    )
    with tempfile.TemporaryDirectory() as folder:
        save_model(Path(folder), TINY if is_rehearsal else {})
        for precision in PRECISIONS:
            asyncio.run(compare(Path(folder), precision, device, seconds, rounds))


if __name__ == "__main__":
    main()
