"""Build what each server needs for one model, and start the server."""

from __future__ import annotations

import shutil
import statistics
import time
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from benchmarks.compare import preparing, servers
from benchmarks.compare.results import MATCHED, NEED_TUNING, PEERS, Section
from benchmarks.compare.servers import BareLoop, HttpServer
from benchmarks.compare.workloads import BULK, repeated
from benchmarks.peers import peer_model
from benchmarks.peers.peer_model import Model, Setup


@dataclass
class ServerFactory:
    """Archives, exports and batch sizes are made on first use, and shared among the servers."""

    section: Section
    folder: Path | None
    """The model's folder. The no-op model has none."""
    tuned_config: Path | None
    texts: list[str]
    scratch: Path

    def __post_init__(self) -> None:
        self._plain = Setup(self.section.task, str(self.folder or ""), self.section.device)
        if self.tuned_config:
            self.section.tuned_settings = preparing.read_settings(self.tuned_config)

    def has(self, row: str) -> bool:
        if row in MATCHED:
            return self.section.task == "classifier" and self._tuned != self._plain
        if row == "bare-tuned" and self.section.tuned_settings.get("workers") not in (None, 1):
            return False  # A single loop says nothing about the speed of several workers.
        if row in NEED_TUNING:
            return self.tuned_config is not None
        return row != "bare" or self.folder is not None

    def arithmetic(self, row: str) -> str:
        if row not in NEED_TUNING or self._tuned == self._plain:
            return ""
        runtime = {"eager": "", "compile": "compiled ", "onnx": "ONNX "}[self._tuned.runtime]
        return runtime + self._tuned.precision

    def is_lossy(self, row: str) -> bool:
        return row in NEED_TUNING and self._tuned.precision != "float32"

    def prepare(self, row: str) -> AbstractContextManager[HttpServer | BareLoop]:
        """Build the row's files now, so that entering the result times only the start-up."""
        device, peer = self.section.device, row.removesuffix("-matched")
        if peer in PEERS:
            setup = self._matched_setup if row in MATCHED else self._peer_setup
            if peer == "torchserve":
                return servers.torchserve_peer(self._stock_store, setup)
            return servers.python_peer(peer, setup)
        archive = self._tuned_archive if row in NEED_TUNING else self._archive
        if row.startswith("bare"):
            return servers.bare(archive, device)
        host = "torchserve" if row == "surehand-torchserve" else "kserve"
        return servers.surehand(archive, host, device)

    @cached_property
    def reference(self) -> dict[str, Any]:
        """The library's own float32 answer to each text. Sorting by length only saves time."""
        texts = sorted(set(self.texts), key=len)
        return dict(zip(texts, self._plain_model(texts, 16)))

    @cached_property
    def _plain_model(self) -> Model:
        return peer_model.load(self._plain)

    @cached_property
    def _tuned(self) -> Setup:
        settings = self.section.tuned_settings
        precision = settings.get("precision", "native").replace("native", "float32")
        return replace(self._plain, runtime=settings.get("runtime", "eager"), precision=precision)

    @cached_property
    def _peer_setup(self) -> Setup:
        return self._searched(self._plain, self._plain_model) if self.folder else self._plain

    @cached_property
    def _matched_setup(self) -> Setup:
        setup = self._tuned
        if setup.runtime == "onnx":
            file = preparing.export_onnx(setup.folder, setup.precision, self.scratch)
            setup = replace(setup, onnx_file=str(file))
        return self._searched(setup, peer_model.load(setup))

    def _searched(self, setup: Setup, model: Model) -> Setup:
        found = search_batch_size(model, setup, self.texts)
        self.section.searches[f"{setup.runtime} {setup.precision}"] = found
        return replace(setup, batch_size=found["best"])

    @cached_property
    def _stock_store(self) -> Path:
        return preparing.stock_store(self._plain.folder, self.scratch / "stock")

    @cached_property
    def _archive(self) -> Path:
        source = self.folder
        if source is None:  # `pack` takes a handler's whole folder.
            (alone := self.scratch / "no-op").mkdir()
            source = Path(shutil.copy(Path(__file__).with_name("no_op.py"), alone))
        return preparing.surehand_archive(source, self.scratch / "default")

    @cached_property
    def _tuned_archive(self) -> Path:
        return preparing.surehand_archive(self.folder, self.scratch / "tuned", self.tuned_config)


_CPU_SIZES = (1, 2, 4, 8, 16, 32, 64)
_GPU_SIZES = (16, 32, 64, 128, 256, 512)
_SIZES_REPEATED = 3


def search_batch_size(model: Model, setup: Setup, texts: list[str]) -> dict[str, Any]:
    """Time each size once, and the fastest twice more in opposite orders. The best median wins."""
    sizes = _CPU_SIZES if setup.device == "cpu" else _GPU_SIZES
    # sentence-transformers sorts a request, so its best size shows only on a large one.
    count = max(sizes[-1], BULK // 2 if setup.task == "embedder" else 0)
    first, second, third = (repeated(texts, 3 * count)[start::3] for start in range(3))

    def speed(part: list[str], size: int) -> float:
        started = time.perf_counter()
        model(part, size)
        return count / (time.perf_counter() - started)

    model(first[:8], 4)
    once = {size: speed(first, size) for size in sizes}
    fastest = sorted(once, key=once.get)[-_SIZES_REPEATED:]
    speeds = {size: [once[size], speed(second, size)] for size in fastest}
    for size in reversed(fastest):
        speeds[size].append(speed(third, size))
    medians = {size: statistics.median(each) for size, each in speeds.items()}
    return {"best": max(medians, key=medians.get), "once": once, "medians": medians}
