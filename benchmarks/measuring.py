"""What the benchmarks share."""

from __future__ import annotations

import itertools
import platform
import re
import statistics
from collections.abc import Sequence
from pathlib import Path

from surehand.core.devices.resources import usable_cores

REPO = Path(__file__).parents[1]
MODEL = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"


def cpu_name() -> str:
    info = Path("/proc/cpuinfo")
    text = info.read_text() if info.exists() else ""
    name = re.search(r"model name\s*: (.*)", text)
    flags = ("avx2", "avx_vnni", "avx512_vnni", "avx512_bf16")
    features = [flag for flag in flags if f" {flag}" in text]
    return (
        f"{name[1] if name else platform.machine()} ({', '.join(features)}), {usable_cores()} cores"
    )


def read_texts(file: Path | None, count: int | None = None) -> list[str]:
    """One text on each line, up to any tab. A short file is repeated to reach `count`."""
    lines = (file or REPO / "demo/sentences.txt").read_text("utf-8-sig").splitlines()
    texts = [line.partition("\t")[0] for line in lines if line.strip()]
    return list(itertools.islice(itertools.cycle(texts), count or len(texts)))


def in_turn(names: Sequence[str], round_number: int) -> list[str]:
    """Every other round runs in reverse order, which evens out a drift in the machine's speed."""
    return list(reversed(names) if round_number % 2 else names)


def cell(values: list[float], digits: int) -> str:
    """A table's cell: the median, and the range in brackets."""
    low, middle, high = (f"{pick(values):,.{digits}f}" for pick in (min, statistics.median, max))
    return middle if len(values) == 1 else f"{middle} ({low} to {high})"
