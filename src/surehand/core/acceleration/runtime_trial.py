"""Chooses between torch and ONNX Runtime, which give the same answers, when no runtime is set.

`pack` exports the graph and times the two. A worker checks the graph's answers against its own
model, and times the two again only on another kind of machine.
"""

from __future__ import annotations

import json
import os
import platform
import re
import shutil
import statistics
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch

from surehand.core.acceleration import onnx_export
from surehand.core.acceleration.accelerate import FlatModule
from surehand.core.acceleration.backends import weights_dtype
from surehand.core.acceleration.changes import Snapshot
from surehand.core.acceleration.onnx_export import Run, Tensors
from surehand.core.acceleration.packed_linear import pack_linear_layers, release_weights
from surehand.core.acceleration.padding import equal_within_rounding
from surehand.core.acceleration.plan import MIN_BYTES_FOR_TRIAL, current_plan, leaves_runtime_open
from surehand.core.acceleration.precision import fits_in_memory
from surehand.core.errors import summarize
from surehand.core.logs import logger

Round = tuple[Tensors, Tensors]
"""The arguments for one item, and those for a chunk. Their shapes should vary as requests' do."""

_RESULT = "trial.json"
# Other code may branch on values, or keep state that a `Snapshot` does not see.
_TRACEABLE = ("surehand.", "timm.", "torch.", "transformers.")
_MIN_GAIN = 1.03
_MIN_ROUNDS = 3
_SECONDS_IN_PACK, _SECONDS_AT_START = 5, 1
_MAX_BYTES = 2**31  # The trial holds the weights three times, and a larger model gains little.


class OnnxCopy:
    """A module in ONNX Runtime, which stands in for it only while the two give the same answers."""

    def __init__(self, flat: FlatModule, run: Run) -> None:
        self._flat, self._run, self._pid = flat, run, os.getpid()
        self._snapshot = Snapshot(flat.module, "It now runs in torch.")

    def __reduce__(self) -> tuple[Any, ...]:
        """A session cannot be copied, so a copy of the model has None here, and uses torch."""
        return type(None), ()

    def is_usable(self) -> bool:
        """A forked child does not have the session's threads."""
        return os.getpid() == self._pid and not self._snapshot.has_changed()

    def __call__(self, *tensors: torch.Tensor) -> Any:
        return self._flat.outputs.unflatten(self._run(*tensors))


def faster_copy(module: torch.nn.Module, rounds: Callable[[], Sequence[Round]]) -> OnnxCopy | None:
    """Return the module in ONNX Runtime, if no runtime is set and a trial finds that faster.

    Call it after `load`. The module must take tensors by position, and run the same operators for
    every input, because the graph is a trace of one call.
    """
    plan, size = current_plan(), sum(each.nbytes for each in module.parameters())
    is_open = leaves_runtime_open(plan.settings, plan.is_runtime_set) and plan.device == "cpu"
    if not is_open or size < MIN_BYTES_FOR_TRIAL or weights_dtype(module) != torch.float32:
        return None
    if not all(type(part).__module__.startswith(_TRACEABLE) for part in module.modules()):
        logger.info("Running in torch, because the model has adapters or layers of its own.")
        return None
    if not find_spec("onnxruntime"):
        logger.info('Running in torch. ONNX Runtime may be faster: install the "onnx" extra.')
        return None
    if size > _MAX_BYTES or not fits_in_memory(module, bytes_per_weight=12):
        logger.info("Running in torch, because the model is too large for a trial of runtimes.")
        return None
    plan.trials += 1
    folder = plan.folder and plan.folder / f"{plan.trials}-trial"
    # Exporting takes seconds, which every start of an unpacked model would have to wait for.
    if not folder or not (plan.keeps or (folder / _RESULT).exists()):
        logger.info("Running in torch. To try ONNX Runtime, pack the model or set runtime to onnx.")
        return None
    try:
        with torch.no_grad():
            return _choose(module, rounds(), folder)
    except Exception as error:
        logger.info("Running in torch, not in ONNX Runtime: %s.", summarize(error))
        if plan.keeps:
            shutil.rmtree(folder, ignore_errors=True)
        return None


def _choose(module: torch.nn.Module, rounds: Sequence[Round], folder: Path) -> OnnxCopy | None:
    plan, machine = current_plan(), _machine()
    speedup = None if plan.keeps else json.loads((folder / _RESULT).read_bytes()).get(machine)
    if speedup is None or speedup >= _MIN_GAIN:
        item, chunk = rounds[0]
        flat = FlatModule(module, (tuple(item), {}))
        if plan.keeps:
            folder.mkdir(parents=True, exist_ok=True)
            # A trace of one item could hard-code that there is only one.
            onnx_export.export(flat, chunk, "float32", folder)
        run = onnx_export.open_graph(flat, folder, torch.get_num_threads())
        # A graph that has passed on this kind of machine only has to fit the loaded model.
        _check_answers(run, flat, [item] if speedup else [item, rounds[-1][1]])
    if speedup is None:
        pack_linear_layers(module)
        speedup = _speedup(run, flat, rounds, _SECONDS_IN_PACK if plan.keeps else _SECONDS_AT_START)
    if plan.keeps:
        (folder / _RESULT).write_text(json.dumps({machine: speedup}))
    is_faster = speedup >= _MIN_GAIN
    logger.info(
        "Running in %s. In a trial, ONNX Runtime was %.2f times as fast as torch. "
        "Set runtime to %s to use the other.",
        *(("ONNX Runtime", speedup, "eager") if is_faster else ("torch", speedup, "onnx")),
    )
    if not is_faster:
        return None
    release_weights(module)
    onnx_copy, plan.chosen_runtime = OnnxCopy(flat, run), "onnx"
    return onnx_copy


def _check_answers(onnx: Run, eager: Run, calls: Sequence[Tensors]) -> None:
    for tensors in calls:
        for actual, expected in zip(onnx(*tensors), eager(*tensors)):
            if not equal_within_rounding(actual, expected, torch.float32):
                raise ValueError("its answers would differ")


def _speedup(onnx: Run, eager: Run, rounds: Sequence[Round], seconds: float) -> float:
    """One item counts for a third and a chunk for two thirds, as they do in `surehand tune`."""
    ratios: list[float] = []
    stop = time.monotonic() + seconds
    for item, chunk in rounds:
        scores = []
        for run in (eager, onnx):
            run(*item)  # The other runtime's threads are still spinning.
            scores.append(_seconds(run, item) ** (1 / 3) * _seconds(run, chunk) ** (2 / 3))
        ratios.append(scores[0] / scores[1])
        if len(ratios) >= _MIN_ROUNDS and time.monotonic() > stop:
            break
    return round(statistics.median(ratios), 2)


def _seconds(run: Run, tensors: Tensors) -> float:
    started = time.perf_counter()
    run(*tensors)
    return time.perf_counter() - started


def _machine() -> str:
    """Name what a trial's result depends on. Virtual machines often share a processor's name."""
    import onnxruntime

    name = platform.processor() or platform.machine()
    with suppress(OSError), Path("/proc/cpuinfo").open() as file:
        name = "".join(re.findall(r"model name\s*: (.*)", file.read(4096))[:1]) or name
    versions = f"torch {torch.__version__}, onnxruntime {onnxruntime.__version__}"
    vectors = torch.backends.cpu.get_cpu_capability()
    return f"{name}, {vectors}, {torch.get_num_threads()} threads, {versions}"
