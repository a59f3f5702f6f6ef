"""TorchServe's batch size, delay and workers, for a lone caller and for 64 at once."""

from __future__ import annotations

import argparse
import asyncio
import json
import re
import statistics
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

from measuring import MODEL, REPO, cpu_name, read_texts

from surehand.adapters.record import ArchiveMetadata
from surehand.core.devices.resources import usable_cores
from surehand.core.model_config import ModelConfig
from surehand.packaging.archiver import build_archive
from surehand.repository.hub import download

sys.path.append(str(REPO / "tests"))
from support.servers import describe, stock_torchserve

CALLERS = 64
LONE_TEXTS = 12


class Variant(NamedTuple):
    workers: int
    threads: int
    batch_size: int
    delay: int

    @property
    def name(self) -> str:
        return "-".join(map(str, self))


def variants(cores: int) -> list[Variant]:
    """The first is the one that the others are compared with."""
    every = [Variant(1, cores, *each) for each in [(64, 1), (64, 5), (64, 0), (8, 1)]]
    return list(dict.fromkeys(every + [Variant(cores, threads, 64, 1) for threads in (1, cores)]))


def stock_store(folder: Path, every: list[Variant]) -> str:
    """An archive for each variant, all pointing at one copy of the weights. Returns the config."""
    (folder / "ready.py").write_text("from surehand import TextClassifier")
    record = ArchiveMetadata(str(folder / "ready.py"), "TextClassifier", str(download(MODEL)))
    models = {}
    for variant in every:
        archive = folder / f"{variant.name}.mar"
        config = ModelConfig({"threads": variant.threads})
        build_archive(archive, "1.0", record, config, {})
        entry = {"defaultVersion": True, "marName": archive.name, "startupTimeout": 600}
        entry.update(minWorkers=variant.workers, maxWorkers=variant.workers)
        entry.update(batchSize=variant.batch_size, maxBatchDelay=variant.delay)
        models[variant.name] = {"1.0": entry}
    snapshot = json.dumps({"name": "startup.cfg", "modelCount": len(models), "models": models})
    return f"decode_input_request=false\nmodel_snapshot={snapshot}"


async def call(port: int, name: str, texts: list[str], callers: int) -> tuple[list, list[float]]:
    """Each text's label and seconds. Bare sockets, since the callers share the model's cores."""
    labels, seconds, pending = [None] * len(texts), [], enumerate(texts)

    async def caller() -> None:
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        for index, text in pending:
            head = f"POST /predictions/{name} HTTP/1.1\r\nContent-Type: text/plain\r\n"
            started = time.perf_counter()
            writer.write(f"{head}Content-Length: {len(text.encode())}\r\n\r\n{text}".encode())
            length = re.search(rb"(?i)content-length: (\d+)", await reader.readuntil(b"\r\n\r\n"))
            labels[index] = json.loads(await reader.readexactly(int(length[1])))["label"]
            seconds.append(time.perf_counter() - started)
        writer.close()

    await asyncio.gather(*(caller() for _ in range(callers)))
    return labels, seconds


def cells(figures: list[float], base: list[float], digits: int) -> str:
    low, middle, high = (f"{pick(figures):.{digits}f}" for pick in (min, statistics.median, max))
    ratio = statistics.median(ours / theirs for ours, theirs in zip(figures, base))
    return f"{middle} ({low} to {high}) | {ratio:.2f}x"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--texts", type=Path)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--count", type=int, default=128, help="texts for the crowd in each round")
    options = parser.parse_args()
    texts, every = read_texts(options.texts, options.count), variants(usable_cores())
    latency: dict[Variant, list[float]] = {variant: [] for variant in every}
    speed: dict[Variant, list[float]] = {variant: [] for variant in every}
    with (
        tempfile.TemporaryDirectory() as store,
        stock_torchserve(store, every[0].name, stock_store(Path(store), every)) as server,
    ):
        port = int(server.url.rpartition(":")[2])
        expected, _ = asyncio.run(call(port, every[0].name, texts, CALLERS))
        for variant in every:
            server.name = variant.name
            server.wait_for(
                lambda: {each["status"] for each in describe(server)["workers"]} == {"READY"},
                "the workers",
            )
            asyncio.run(call(port, variant.name, texts[:CALLERS], CALLERS))
        for number in range(options.rounds):
            print(f"Round {number + 1} of {options.rounds}", file=sys.stderr)
            for variant in every:
                _, seconds = asyncio.run(call(port, variant.name, texts[:LONE_TEXTS], 1))
                latency[variant].append(statistics.median(seconds) * 1000)
                started = time.perf_counter()
                labels, _ = asyncio.run(call(port, variant.name, texts, CALLERS))
                speed[variant].append(len(texts) / (time.perf_counter() - started))
                assert labels == expected
    print(f"{cpu_name()}; median and range of {options.rounds} interleaved rounds\n")
    print(
        "| Workers | Threads | Batch size | Delay, ms | One caller, ms | Ratio "
        f"| {CALLERS} callers, texts a second | Ratio |\n{'|---' * 8}|"
    )
    for variant in every:
        lone = cells(latency[variant], latency[every[0]], 1)
        crowd = cells(speed[variant], speed[every[0]], 0)
        print(f"| {' | '.join(map(str, variant))} | {lone} | {crowd} |")


if __name__ == "__main__":
    main()
