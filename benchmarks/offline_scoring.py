"""`surehand predict`: its speed beside a bare loop, and its memory as the file grows.

    python benchmarks/offline_scoring.py [--texts FILE] [--only speed|memory]

The bare loop is transformers at its best in float32: it tokenises all the texts at once, sorts all
of them by length, and runs in inference mode, with the batch size that is fastest here and as many
threads as surehand's worker. Both sides are timed after loading and warming up.
"""

from __future__ import annotations

import argparse
import csv
import json
import re
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil
from measuring import MODEL, cell, cpu_name, in_turn, read_texts

from surehand.core.devices.resources import usable_cores

BATCH_SIZES = (8, 16, 32, 64)
NO_OP = """from surehand import Handler


class NoOp(Handler):
    def predict(self, texts: list[str]) -> list[int]:
        return [len(text) for text in texts]
"""


def predict_command(source: object, rows: Path, output: Path) -> list[str]:
    flags = ["--input", rows, "--output", output, "--force", "--set", "device=cpu"]
    flags += ["--set", "log_level=warning"]
    return [sys.executable, "-m", "surehand", "predict", *map(str, [source, *flags])]


def write_rows(path: Path, texts: list[str]) -> Path:
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file)
        writer.writerow(["id", "text"])
        writer.writerows(enumerate(texts))
    return path


class BareLoop:
    def __init__(self, model: str) -> None:
        import torch
        from transformers import AutoModelForSequenceClassification, AutoTokenizer

        torch.set_num_threads(usable_cores())
        self.tokenizer = AutoTokenizer.from_pretrained(model)
        self.model = AutoModelForSequenceClassification.from_pretrained(model).float().eval()

    def run(self, texts: list[str], batch_size: int) -> tuple[float, list[str]]:
        import torch

        started, labels = time.perf_counter(), [""] * len(texts)
        ids = self.tokenizer(texts, truncation=True)["input_ids"]
        order = sorted(range(len(texts)), key=lambda at: len(ids[at]))
        with torch.inference_mode():
            for start in range(0, len(order), batch_size):
                places = order[start : start + batch_size]
                rows = {"input_ids": [ids[at] for at in places]}
                logits = self.model(**self.tokenizer.pad(rows, return_tensors="pt")).logits
                for at, best in zip(places, logits.softmax(-1).argmax(-1).tolist()):
                    labels[at] = self.model.config.id2label[best]
        return time.perf_counter() - started, labels


def measure_speed(folder: Path, model: str, texts: list[str], rounds: int) -> None:
    rows, output = write_rows(folder / "texts.csv", texts), folder / "labels.jsonl"
    started = time.perf_counter()
    bare = BareLoop(model)
    bare.run(texts[:32], 32)
    start_up = {"bare loop": [time.perf_counter() - started], "surehand predict": []}
    # A fifth of the texts by length, taken in runs, pads as little as the whole sorted file does.
    by_length = sorted(texts, key=len)
    trial = [text for at, text in enumerate(by_length) if at // 64 % 5 == 2] or texts
    best = min(BATCH_SIZES, key=lambda size: bare.run(trial, size)[0])
    rates: dict[str, list[float]] = {name: [] for name in start_up}
    for number in range(rounds):
        for name in in_turn(list(rates), number):
            if name == "bare loop":
                seconds, labels = bare.run(texts, best)
            else:
                started = time.perf_counter()
                command = [*predict_command(model, rows, output), "--set", "precision=float32"]
                said = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
                seconds = float(re.search(r"rows in ([\d.,]+) s", said)[1].replace(",", ""))
                start_up[name].append(time.perf_counter() - started - seconds)
            rates[name].append(len(texts) / seconds)
    answers = [json.loads(line)["answer"]["label"] for line in output.read_text().splitlines()]
    same = sum(ours == theirs for ours, theirs in zip(answers, labels))
    print(f"\n{len(texts):,} texts. The bare loop's best batch size is {best}.\n")
    print("| | Rows/s | Start-up and exit, s |\n|---|---|---|")
    for name, values in rates.items():
        print(f"| {name} | {cell(values, 1)} | {cell(start_up[name], 1)} |")
    shares = [100 * ours / theirs for theirs, ours in zip(*rates.values())]
    print(f"\npredict reaches {cell(shares, 0)}% of the bare loop. The goal is 95%.")
    print(f"{same:,} of {len(texts):,} labels agree.")


def peak_megabytes(command: list[str]) -> float:
    """The sum of each process's own peak, which Linux records, so that no spike is missed."""
    peaks: dict[int, int] = {}
    with psutil.Popen(command, stdout=subprocess.DEVNULL) as process:
        while process.poll() is None:
            with suppress(psutil.Error):
                for each in (process, *process.children(recursive=True)):
                    with suppress(OSError):
                        status = Path(f"/proc/{each.pid}/status").read_text()
                        if peak := re.search(r"VmHWM:\s*(\d+)", status):
                            peaks[each.pid] = int(peak[1])
            time.sleep(0.05)
    if process.returncode:
        sys.exit("surehand predict failed.")
    return sum(peaks.values()) * 1024 / 1e6


def measure_memory(folder: Path, file: Path | None, count: int) -> None:
    handler = folder / "no-op/handler.py"
    handler.parent.mkdir()
    handler.write_text(NO_OP)
    counts = count // 10, count
    inputs = [write_rows(folder / f"{each}.csv", read_texts(file, each)) for each in counts]
    print(f"\n| Input and output | {counts[0]:,} rows, MB | {count:,} rows, MB | Growth |")
    print("|---|---|---|---|")
    for before, after in (("csv", "jsonl"), ("csv", "csv"), ("csv", "parquet"), ("parquet",) * 2):
        # The Parquet input is the output of the line before.
        sources = [each.with_suffix(".csv.parquet") for each in inputs]
        small, large = (
            peak_megabytes(predict_command(handler, each, Path(f"{each}.{after}")))
            for each in (inputs if before == "csv" else sources)
        )
        print(f"| {before} to {after} | {small:.0f} | {large:.0f} | {large / small - 1:.1%} |")
    print("\nThe goal is at most 20%.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--texts", type=Path, help="a file with one text on each line")
    parser.add_argument("--only", choices=["speed", "memory"])
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--items", type=int, default=1750, help="rows for the speed")
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--rows", type=int, default=1_000_000, help="rows for the memory")
    options = parser.parse_args()
    print(cpu_name())
    with tempfile.TemporaryDirectory() as folder:
        if options.only != "memory":
            texts = read_texts(options.texts, options.items)
            measure_speed(Path(folder), options.model, texts, options.rounds)
        if options.only != "speed":
            measure_memory(Path(folder), options.texts, options.rows)


if __name__ == "__main__":
    main()
