"""Pack a real model, serve it on the built-in server and on TorchServe, and compare the answers."""

from __future__ import annotations

import itertools
import json
import re
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from surehand.cli.serve_torchserve import check_java
from surehand.core.errors import SetupError

MODEL = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
SIZES = (1, 9, 1000)
SUREHAND = (sys.executable, "-m", "surehand")
SAMPLES = Path(__file__).with_name("sentences.txt").read_text().splitlines()

Answers = list[dict[str, Any]]


@contextmanager
def serving(archive: Path, server: str) -> Iterator[str]:
    command = [*SUREHAND, "serve", str(archive), "--server", server, "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        assert process.stdout
        try:
            for line in process.stdout:
                print(line, end="")
                if ready := re.match(r"Serving \S+ at (\S+)", line):
                    yield ready[1]
                    return
            sys.exit(f"{server} did not start.")
        finally:
            process.terminate()
            process.communicate()


def classify(url: str, sentences: list[str]) -> Answers:
    body = json.dumps({"instances": sentences}).encode()
    headers = {"Content-Type": "application/json"}
    request = urllib.request.Request(f"{url}/v1/models/sentiment:predict", body, headers)
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with direct.open(request) as response:
        answers: Answers = json.load(response)["predictions"]
    return answers


def exercise(url: str) -> Answers:
    everything: Answers = []
    for size in SIZES:
        sentences = list(itertools.islice(itertools.cycle(SAMPLES), size))
        started = time.perf_counter()
        answers = classify(url, sentences)
        seconds = time.perf_counter() - started
        rate = size / seconds
        print(f"  {size:>5,} in one request: {seconds * 1000:>7,.0f} ms, {rate:>4.0f} a second")
        everything += answers
    for sentence, answer in zip(SAMPLES[:9], answers):
        print(f"  {answer['label']:<8} {answer['score']:.4f}  {sentence[:70]}")
    return everything


def main() -> None:
    servers = ["kserve", "torchserve"]
    try:
        check_java()
    except SetupError:
        print("There is no Java here, so only the built-in server will run.")
        servers.remove("torchserve")
    results = []
    with tempfile.TemporaryDirectory() as out:
        if subprocess.run(
            [*SUREHAND, "pack", MODEL, "--name", "sentiment", "--out", out]
        ).returncode:
            sys.exit(1)
        for server in servers:
            print()
            with serving(Path(out, "model-store", "sentiment.mar"), server) as url:
                results.append(exercise(url))
    if len(results) == 2:
        pairs = list(zip(*results))
        agreed = sum(first["label"] == second["label"] for first, second in pairs)
        gap = max(abs(first["score"] - second["score"]) for first, second in pairs)
        print(f"\nThe servers agree on {agreed:,} of {len(pairs):,} labels.")
        print(f"Their scores differ by {gap:.0e} at most.")
        sys.exit(agreed != len(pairs))


if __name__ == "__main__":
    main()
