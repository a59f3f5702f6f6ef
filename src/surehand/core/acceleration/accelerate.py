"""Runs a module in the configured runtime and precision, after checking its answers."""

from __future__ import annotations

import copy
import gc
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch.utils import _pytree as pytree

from surehand.core.acceleration import backends
from surehand.core.acceleration.float32 import wants_float32
from surehand.core.acceleration.onnx_export import Run
from surehand.core.acceleration.plan import (
    CTRANSLATE2_HANDLERS,
    AccelerationPlan,
    after_load,
    current_plan,
    is_audited,
    needs_preparing,
)
from surehand.core.acceleration.prepared import REFERENCES, prepared_folder
from surehand.core.acceleration.references import (
    TOLERANCES,
    check_error,
    describe_failure,
    relative_error,
)
from surehand.core.acceleration.tf32 import full_float32
from surehand.core.errors import SetupError, summarize
from surehand.core.logs import logger

_SAME_WEIGHTS_TOLERANCE = 3e-3  # Older archives hold references that a GPU computed in TF32.

CallArguments = tuple[tuple[Any, ...], dict[str, Any]]
"""The positional and keyword arguments of one call of a module."""


def accelerate_for(
    module: torch.nn.Module, calls: Sequence[CallArguments], is_converted: bool = False
) -> torch.nn.Module:
    """Accelerate a module. The first of `calls` is traced, and all of them are checked.

    `is_converted` says that `apply_precision` has converted it, so only the runtime is left.
    """
    plan = current_plan()
    if plan.settings.runtime == "ctranslate2":
        raise SetupError(f"This handler cannot use {plan}. {CTRANSLATE2_HANDLERS}")
    plan.modules += 1
    if not is_converted and (
        plan.settings.precision != "native" or plan.settings.runtime == "onnx"
    ):
        module.float()
    if not needs_preparing(plan.settings):
        return module
    in_eval_mode(module).to(plan.device)
    calls = pytree.tree_map_only(torch.Tensor, lambda t: t.to(plan.device), list(calls))
    with torch.no_grad():
        flat = FlatModule(module, calls[0])
    if not (flat.inputs.is_plain() and flat.outputs.is_plain()):
        raise SetupError(
            f"For {plan}, a module must take and return tensors, or lists and dicts of them."
        )
    problem = backends.unsupported_reason(plan.settings, plan.device)
    # `pack` prepares the module even if this machine cannot run it, since another may serve it.
    if plan.keeps or not problem:
        prepare = partial(_prepare, flat, calls, plan)
        with prepared_folder(prepare, partial(_matches_weights, flat, plan)) as folder:
            if not problem:
                try:
                    return _verified(flat, folder, plan)
                except Exception as error:
                    problem = describe_failure(error)
    plan.fall_back(problem)
    return module


def in_eval_mode(module: torch.nn.Module) -> torch.nn.Module:
    with suppress(NotImplementedError):  # A torch.export module refuses `eval`.
        module.eval()
    return module


def _matches_weights(flat: FlatModule, plan: AccelerationPlan, folder: Path) -> bool:
    """Return whether the files in `folder` were prepared from the weights that are now loaded."""
    return _worst_error(flat, folder, plan) <= max(_SAME_WEIGHTS_TOLERANCE, _own_tolerance(flat))


def _own_tolerance(module: torch.nn.Module) -> float:
    """Return the error that rounding explains in the precision of the module's weights."""
    name = str(backends.weights_dtype(module)).removeprefix("torch.")
    return TOLERANCES.get(name, TOLERANCES["float32"])


def _worst_error(run: Run, folder: Path, plan: AccelerationPlan) -> float:
    references = torch.load(folder / REFERENCES, plan.device, weights_only=True)
    # Use the same mode as serving does, or torch.compile would compile a second time.
    with torch.inference_mode():
        errors = [relative_error(run(*inputs), expected) for inputs, expected in references]
    return float(torch.tensor(errors).max())  # Unlike Python's max, torch's propagates a NaN.


def _prepare(
    flat: FlatModule, calls: Sequence[CallArguments], plan: AccelerationPlan, folder: Path
) -> None:
    inputs = [flat.flatten_inputs(call) or [] for call in calls]
    with torch.no_grad(), full_float32():
        references = [(tensors, list(flat(*tensors))) for tensors in inputs]
        backends.prepare(flat, inputs[0], plan.settings, folder)
    # Clone the tensors, because saving a view saves its whole storage.
    copies = pytree.tree_map_only(torch.Tensor, lambda t: t.cpu().clone(), references)
    torch.save(copies, folder / REFERENCES)


def _verified(flat: FlatModule, folder: Path, plan: AccelerationPlan) -> Accelerated:
    run, precision = backends.load(flat, plan.settings, folder), plan.settings.precision
    if precision == "native":
        # TF32 may be on. Turning it off for the check would make torch.compile compile twice.
        precision = "tf32" if plan.device.startswith("cuda") else "float32"
    check_error(_worst_error(run, folder, plan), max(TOLERANCES[precision], _own_tolerance(flat)))
    if plan.keeps:
        backends.save_compile_cache(plan.settings, folder)
    half = getattr(run, "clone", None)  # `HalfPrecision` has this, even inside torch.compile.
    if half is None or is_audited(plan.settings):  # The audit needs the float32 weights.
        return Accelerated(flat, run, flat.module)
    # Free the float32 weights, which `load` holds until it returns.
    after_load(gc.collect)
    after_load(torch.cuda.empty_cache)
    return Accelerated(half, run, None)


class Accelerated(torch.nn.Module):
    """Runs calls that look like the example on the back end, and others on the module itself.

    In half precision there is no `original`, so that its memory can be freed. A float32 module is
    made from the half-precision one only if the handler turns out to need it.
    """

    def __init__(self, flat: FlatModule, run: Run, original: torch.nn.Module | None) -> None:
        super().__init__()
        # Bypass Module.__setattr__, so that these do not become submodules that `.to()` would move.
        vars(self).update(_flat=flat, _run=run, _original=original, _has_warned=False)

    def __getattr__(self, name: str) -> Any:
        """Forward any other attribute, such as `config`, to the original module."""
        if name.startswith("_"):
            return super().__getattr__(name)
        value = getattr(self._flat.module, name)
        if not callable(value) and not torch.is_tensor(value):
            return value
        vars(self)["_original"] = self._in_float32()
        return getattr(self._original, name)

    def _in_float32(self) -> Any:
        if self._original is not None:
            return self._original
        with torch.inference_mode(False), torch.no_grad():
            return copy.deepcopy(self._flat.module).float()

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if wants_float32.get() and self._original is not None:
            return self._original(*args, **kwargs)
        tensors = self._flat.flatten_inputs((args, kwargs))
        problem = "its arguments are not those of the example"
        if tensors is not None:
            try:
                return self._flat.outputs.unflatten(self._run(*tensors))
            except Exception as error:
                if isinstance(error, (MemoryError, torch.OutOfMemoryError)):
                    raise
                problem = summarize(error)
        # If the input is at fault, the original module raises the error that the handler expects.
        # A float32 copy is kept only if it answers, so that a bad input costs no lasting memory.
        original = self._in_float32()
        answer = original(*args, **kwargs)
        if not self._has_warned:
            vars(self).update(_original=original, _has_warned=True)
            logger.warning("A call ran in eager float32, as later ones may: %s.", problem)
        return answer


class _TreeStructure:
    """The structure of nested lists and dicts, with every value but the tensors.

    It uses torch's private pytree module, where transformers and torch.export register their types.
    """

    def __init__(self, tree: Any) -> None:
        self._leaves, self._layout = pytree.tree_flatten(tree)
        self._leaves = [torch.Tensor if torch.is_tensor(each) else each for each in self._leaves]

    def __deepcopy__(self, memo: Any) -> _TreeStructure:
        return self  # It is immutable, and torch warns when a TreeSpec is copied.

    def unflatten(self, tensors: Sequence[torch.Tensor]) -> Any:
        rest = iter(tensors)
        leaves = [next(rest) if each is torch.Tensor else each for each in self._leaves]
        return pytree.tree_unflatten(leaves, self._layout)

    def flatten(self, tree: Any) -> list[torch.Tensor] | None:
        """Return the tensors in `tree`, or None if anything but its tensors is different."""
        leaves, layout = pytree.tree_flatten(tree)
        is_same = layout == self._layout and all(
            torch.is_tensor(new) if old is torch.Tensor else type(new) is type(old) and new == old
            for new, old in zip(leaves, self._leaves)
        )
        return list(filter(torch.is_tensor, leaves)) if is_same else None

    def is_plain(self) -> bool:
        kinds = (type, type(None), bool, int, float, str)
        return torch.Tensor in self._leaves and all(isinstance(x, kinds) for x in self._leaves)


class FlatModule(torch.nn.Module):
    """Wraps any module as a function from tensors to tensors, which is what exporters take."""

    def __init__(self, module: torch.nn.Module, example: CallArguments) -> None:
        super().__init__()
        self.module = module
        self.inputs = _TreeStructure(_in_order(example))
        self.outputs = _TreeStructure(module(*example[0], **example[1]))
        self.training = False

    def train(self, mode: bool = True) -> FlatModule:
        """Do nothing. Exporters call this, and a `torch.export` module would refuse it."""
        return self

    def flatten_inputs(self, call: CallArguments) -> list[torch.Tensor] | None:
        return self.inputs.flatten(_in_order(call))

    def forward(self, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        positional, named = self.inputs.unflatten(tensors)
        outputs = pytree.tree_leaves(self.module(*positional, **named))
        return tuple(each for each in outputs if torch.is_tensor(each))


def _in_order(call: CallArguments) -> CallArguments:
    return tuple(call[0]), dict(sorted(call[1].items()))
