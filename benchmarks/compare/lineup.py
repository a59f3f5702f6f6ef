"""One model's contenders. What they need is made when first asked for, and only once."""

from __future__ import annotations

import shutil
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from benchmarks.compare import preparing, starting
from benchmarks.compare.contenders import BareLoop, HttpServer
from benchmarks.compare.results import Section
from benchmarks.compare.rows import MATCHED, NEED_TUNING, PEERS
from benchmarks.compare.searching import search_batch_size
from benchmarks.peers import peer_model
from benchmarks.peers.peer_model import Model, Setup


@dataclass
class Lineup:
    section: Section
    folder: Path | None
    """The model's. The no-op has none."""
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
            return False  # One loop is no limit for several workers.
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
        """Entering the result starts the contender, and does nothing else."""
        device, peer = self.section.device, row.removesuffix("-matched")
        if peer in PEERS:
            setup = self._matched_setup if row in MATCHED else self._peer_setup
            if peer == "torchserve":
                return starting.torchserve_peer(self._stock_store, setup)
            return starting.python_peer(peer, setup)
        archive = self._tuned_archive if row in NEED_TUNING else self._archive
        if row.startswith("bare"):
            return starting.bare(archive, device)
        host = "torchserve" if row == "surehand-torchserve" else "kserve"
        return starting.surehand(archive, host, device)

    @cached_property
    def reference(self) -> dict[str, Any]:
        """Plain transformers or sentence-transformers in float32. Sorted only to save time."""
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
