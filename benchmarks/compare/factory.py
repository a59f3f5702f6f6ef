"""Build what each server needs for one model, and start the server."""

from __future__ import annotations

import shutil
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from benchmarks.compare import inputs, preparing, protocols, servers
from benchmarks.compare.batch_search import GPU_SIZES, search_batch_size
from benchmarks.compare.cases import PASSAGES, Case
from benchmarks.compare.results import Section
from benchmarks.compare.rows import MATCHED, NEED_TUNING, SPECIALISTS, STOCK, Specialist
from benchmarks.compare.servers import BareLoop, HttpServer
from benchmarks.measuring import cpu_name
from benchmarks.peers import peer_model
from benchmarks.peers.peer_model import SORTED_TASKS, Predictor, Setup

_RUNTIME_TITLES = {"eager": "", "compile": "compiled", "onnx": "ONNX"}
_INFINITY_BATCH_SIZE = 8  # Infinity sorts 8 batches at a time, which is the whole crowd.


@dataclass
class ServerFactory:
    """Archives, exports and batch sizes are made on first use, and shared among the servers."""

    case: Case
    device: str
    folder: Path | None
    """The model's folder. The no-op model has none."""
    tuned_config: Path | None
    search_items: list[str]
    kept: Path
    """For files that a later run can use again."""
    scratch: Path

    def __post_init__(self) -> None:
        self._plain = Setup(self.case.task, str(self.folder or ""), self.device)
        self.tuned_settings = (
            preparing.read_settings(self.tuned_config) if self.tuned_config else {}
        )
        self.searches: dict[str, dict[str, Any]] = {}

    def has(self, row: str) -> bool:
        task = self.case.task
        if specialist := SPECIALISTS.get(row):
            has_instructions = specialist.precision != "bfloat16" or "bf16" in cpu_name()
            return task in SORTED_TASKS and self.device == "cpu" and has_instructions
        if row in MATCHED:
            return task == "classifier" and self._tuned != self._plain
        if row.startswith("bare") and task not in ("classifier", "embedder"):
            return False
        if row == "bare-tuned" and self.tuned_settings.get("workers") not in (None, 1):
            return False  # A single loop says nothing about the speed of several workers.
        return row not in NEED_TUNING or self.tuned_config is not None

    def arithmetic(self, row: str) -> str:
        chosen = SPECIALISTS.get(row) or (self._tuned if row in NEED_TUNING else self._plain)
        if (chosen.runtime, chosen.precision) == ("eager", "float32"):
            return ""
        return f"{_RUNTIME_TITLES.get(chosen.runtime, chosen.runtime)} {chosen.precision}".strip()

    def is_lossy(self, row: str) -> bool:
        if row in SPECIALISTS:
            return SPECIALISTS[row].precision != "float32"
        return self._tuned.precision != "float32" if row in MATCHED else row in NEED_TUNING

    def depends_on_inputs(self, row: str) -> bool:
        """Infinity's batch size is a flag, so it is started again for passages."""
        return row in SPECIALISTS and SPECIALISTS[row].library == "infinity"

    def prepare(self, row: str, section: Section) -> AbstractContextManager[HttpServer | BareLoop]:
        """Build the row's files now, so that entering the result times only the start-up."""
        if row in SPECIALISTS:
            return self._specialist(SPECIALISTS[row], section)
        if (peer := row.removesuffix("-matched")) in STOCK:
            setup = self._matched_setup if row in MATCHED else self._peer_setup
            if peer == "torchserve":
                return servers.torchserve_peer(self._stock_store, setup, self._protocol)
            return servers.python_peer(peer, setup, self._protocol)
        archive = self._tuned_archive if row in NEED_TUNING else self._archive
        if row.startswith("bare"):
            return servers.bare(archive, self.device)
        host = "torchserve" if row == "surehand-torchserve" else "kserve"
        return servers.surehand(archive, host, self.device, self._protocol)

    def reference(self, items: list[str]) -> dict[str, Any]:
        """The library's own float32 answer to each item. Sorting by length only saves time."""
        distinct = sorted(set(items), key=len)
        return dict(zip(distinct, self._plain_predictor.predict(distinct)))

    def _specialist(
        self, specialist: Specialist, section: Section
    ) -> AbstractContextManager[HttpServer]:
        _, library, runtime, precision = specialist
        setup = replace(self._plain, library=library, runtime=runtime, precision=precision)
        if runtime == "onnx":
            exports = preparing.export_for_specialists(setup.task, self.folder, self.kept)
            setup = replace(setup, folder=str(exports / precision))
        python = servers.python_of(specialist.environment)
        if library != "infinity":
            return servers.python_peer("mosec", setup, self._protocol, python)
        size = 1 if section.inputs == PASSAGES else _INFINITY_BATCH_SIZE
        return servers.infinity(replace(setup, batch_size=size), python)

    @cached_property
    def _protocol(self) -> protocols.Protocol:
        if self.case.task == "image classifier":
            return protocols.Protocol(probe=inputs.images(1, seed=0)[0])
        return protocols.V1_WITH_QUERY if self.case.task == "reranker" else protocols.V1

    @cached_property
    def _plain_predictor(self) -> Predictor:
        return Predictor(replace(self._plain, batch_size=16))

    @cached_property
    def _tuned(self) -> Setup:
        settings = self.tuned_settings
        precision = settings.get("precision", "native").replace("native", "float32")
        return replace(self._plain, runtime=settings.get("runtime", "eager"), precision=precision)

    @cached_property
    def _peer_setup(self) -> Setup:
        if not self.case.batch_sizes:
            return self._plain
        return self._searched(self._plain, self._plain_predictor.model)

    @cached_property
    def _matched_setup(self) -> Setup:
        setup = self._tuned
        if setup.runtime == "onnx":
            file = preparing.export_classifier(setup.folder, setup.precision, self.kept)
            setup = replace(setup, onnx_file=str(file))
        return self._searched(setup, peer_model.load(setup))

    def _searched(self, setup: Setup, model: peer_model.Model) -> Setup:
        sizes = self.case.batch_sizes if self.device == "cpu" else GPU_SIZES
        found = search_batch_size(model, sizes, self.search_items)
        self.searches[f"{setup.runtime} {setup.precision}"] = found
        return replace(setup, batch_size=found["best"])

    @cached_property
    def _stock_store(self) -> Path:
        return preparing.stock_store(self._plain.folder, self.scratch / "stock")

    @cached_property
    def _archive(self) -> Path:
        if self.folder:
            return preparing.surehand_archive(self.folder, self.scratch / "default")
        (alone := self.scratch / "no-op").mkdir()  # `pack` takes a handler's whole folder.
        source = Path(shutil.copy(Path(__file__).with_name("no_op.py"), alone))
        return preparing.surehand_archive(source, self.scratch / "default")

    @cached_property
    def _tuned_archive(self) -> Path:
        return preparing.surehand_archive(self.folder, self.scratch / "tuned", self.tuned_config)
