"""`accelerate`: a module in the runtime and precision of the settings, once its answers agree."""

from __future__ import annotations

import shutil
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
from torch.utils import _pytree as pytree

from surehand.core.acceleration import backends
from surehand.core.acceleration.backends import Run, Tensors
from surehand.core.acceleration.flat import Call, Flat
from surehand.core.acceleration.hardware import obstacle
from surehand.core.acceleration.plan import (
    AccelerationPlan,
    current_plan,
    is_loading,
    needs_preparing,
)
from surehand.core.errors import SetupError, summarize
from surehand.core.logs import logger

_REFERENCES = "references.pt"
# As a share of the answers' size. These tell a fault from rounding; `tune` judges the rounding.
_TOLERANCES = {"int8": 0.2, "bfloat16": 0.1, "float16": 0.02}
_FLOAT32_TOLERANCE = 1e-3
_SAME_WEIGHTS_TOLERANCE = 3e-3  # A GPU may run float32 convolutions as TF32.


def accelerate(module: torch.nn.Module, /, *args: Any, **kwargs: Any) -> torch.nn.Module:
    """The module, run as the settings `runtime` and `precision` say. Call this inside `load`.

    The other arguments are an example of a call: a batch of two or more realistic items.
    With the default settings, or where the answers would be wrong, the module itself comes back.
    """
    if not isinstance(module, torch.nn.Module):
        raise SetupError(f"accelerate takes a torch module, not a {type(module).__name__}.")
    if not any(map(torch.is_tensor, pytree.tree_leaves((args, kwargs)))):
        raise SetupError("accelerate needs an example of a call, as in accelerate(module, batch).")
    if not is_loading():
        logger.warning("accelerate was called outside a server's load, so it has no settings.")
    calls: list[Call] = [(args, kwargs)]
    if needs_preparing(current_plan().settings):
        # A trace can keep the example's batch size, which only another size shows.
        first = pytree.tree_map_only(torch.Tensor, lambda t: t[:1] if t.ndim else t, calls[0])
        with suppress(Exception), torch.no_grad():
            _evaluating(module)(*first[0], **first[1])
            calls.append(first)
    return accelerate_for(module, calls)


def accelerate_for(module: torch.nn.Module, calls: Sequence[Call]) -> torch.nn.Module:
    """The first call is traced, and all are checked."""
    plan = current_plan()
    plan.modules += 1
    if plan.settings.precision != "native" or plan.settings.runtime == "onnx":
        module.float()
    if not needs_preparing(plan.settings):
        return module
    _evaluating(module).to(plan.device)
    calls = pytree.tree_map_only(torch.Tensor, lambda t: t.to(plan.device), list(calls))
    with torch.no_grad():
        flat = Flat(module, calls[0])
    if not (flat.inputs.is_plain() and flat.outputs.is_plain()):
        raise SetupError(
            f"For {plan}, a module must take and return tensors, or lists and dicts of them."
        )
    problem = obstacle(plan.settings, plan.device)
    # An archive is prepared whatever this machine lacks, since it may be served on another.
    if plan.keeps or not problem:
        with _prepared(flat, calls, plan) as folder:
            if not problem:
                try:
                    return Accelerated(flat, _checked(flat, folder, plan))
                except Exception as error:
                    problem = str(error) if isinstance(error, _Disagreement) else summarize(error)
    plan.fallbacks.append(problem)
    logger.warning("Falling back to float32 from %s: %s.", plan, problem)
    return module


def _evaluating(module: torch.nn.Module) -> torch.nn.Module:
    with suppress(NotImplementedError):  # torch.export
        module.eval()
    return module


@contextmanager
def _prepared(flat: Flat, calls: Sequence[Call], plan: AccelerationPlan) -> Iterator[Path]:
    settings = plan.settings
    kept = plan.folder and plan.folder / f"{plan.modules}-{settings.runtime}-{settings.precision}"
    if kept and (kept / _REFERENCES).exists() and _is_fresh(flat, kept, plan):
        yield kept
    elif kept and plan.keeps:
        shutil.rmtree(kept, ignore_errors=True)  # What an interrupted run left
        kept.mkdir(parents=True)
        _make(flat, calls, plan, kept)
        yield kept
    else:
        logger.info("Preparing %s. `surehand pack` does this once, ahead of every start.", plan)
        with tempfile.TemporaryDirectory(prefix="surehand-") as scratch:
            _make(flat, calls, plan, Path(scratch))
            yield Path(scratch)


def _is_fresh(flat: Flat, folder: Path, plan: AccelerationPlan) -> bool:
    """Whether the module that has loaded is the one that the files were made from."""
    with suppress(Exception):
        if _worst_error(flat, folder, plan) <= _SAME_WEIGHTS_TOLERANCE:
            return True
    logger.warning("Passing over %s, which was prepared from other weights.", folder)
    return False


def _worst_error(run: Run, folder: Path, plan: AccelerationPlan) -> float:
    references = torch.load(folder / _REFERENCES, plan.device, weights_only=True)
    with torch.inference_mode():  # As in serving, or torch.compile would compile again.
        errors = [_error(run(*inputs), expected) for inputs, expected in references]
    return float(torch.tensor(errors).max())  # Unlike Python's, this max keeps a NaN.


def _make(flat: Flat, calls: Sequence[Call], plan: AccelerationPlan, folder: Path) -> None:
    inputs = [flat.tensors_of(call) or [] for call in calls]
    with torch.no_grad():
        references = [(tensors, list(flat(*tensors))) for tensors in inputs]
        backends.make(flat, inputs[0], plan.settings, folder)
    # Cloned, since saving a view saves all that it is a view of.
    copies = pytree.tree_map_only(torch.Tensor, lambda t: t.cpu().clone(), references)
    torch.save(copies, folder / _REFERENCES)


class _Disagreement(Exception):
    pass


def _checked(flat: Flat, folder: Path, plan: AccelerationPlan) -> Run:
    run = backends.start(flat, plan.settings, folder)
    tolerance = _TOLERANCES.get(plan.settings.precision, _FLOAT32_TOLERANCE)
    if not (error := _worst_error(run, folder, plan)) <= tolerance:
        raise _Disagreement(
            f"on this machine its answers are {error:.1%} away from the reference answers"
        )
    if plan.keeps:
        backends.keep_kernels(plan.settings, folder)
    logger.info("Using %s, which is near enough to the reference answers.", plan)
    return run


def _error(answers: Tensors, expected: Tensors) -> float:
    if [each.shape for each in answers] != [each.shape for each in expected]:
        raise _Disagreement("its answers have other shapes than the reference answers")
    pairs = [(got.float(), want.float()) for got, want in zip(answers, expected)]
    errors = [
        torch.where(got == want, 0, got - want).norm()
        / want.nan_to_num(0, 0, 0).norm().clamp_min(1e-12)
        for got, want in pairs
    ]
    return float(torch.stack(errors).max())


class Accelerated(torch.nn.Module):
    """Calls that are like the example take the fast way, and the module answers any other."""

    def __init__(self, flat: Flat, run: Run) -> None:
        super().__init__()
        vars(self).update(_flat=flat, _run=run, _has_warned=False)  # Not submodules, to be moved.

    def __getattr__(self, name: str) -> Any:
        """Whatever else the module has, such as its `config`."""
        if name.startswith("_"):
            return super().__getattr__(name)
        return getattr(self._flat.module, name)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        tensors = self._flat.tensors_of((args, kwargs))
        problem = "its arguments are not those of the example"
        if tensors is not None:
            try:
                return self._flat.outputs.filled(self._run(*tensors))
            except Exception as error:
                if isinstance(error, (MemoryError, torch.OutOfMemoryError)):
                    raise
                problem = summarize(error)
        # If the input is at fault, this raises the error that the handler knows.
        answer = self._flat.module(*args, **kwargs)
        if not self._has_warned:
            vars(self)["_has_warned"] = True
            logger.warning("A call ran in eager float32, as later ones may: %s.", problem)
        return answer
