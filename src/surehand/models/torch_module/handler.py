"""Tensors in and out of a saved torch module."""

from __future__ import annotations

from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch
from torch.utils import _pytree as pytree

from surehand.core.acceleration.accelerate import accelerate_for
from surehand.core.acceleration.flat import Call
from surehand.core.acceleration.plan import current_plan, needs_preparing
from surehand.core.errors import SetupError
from surehand.models.arrays import ArrayModel, Rows, split_rows
from surehand.models.model_files import choose_file
from surehand.models.torch_module import is_exported, module_files
from surehand.models.torch_module.programs import Exported, Scripted, last_line

# An exported program checks its sizes with assertions, and `raise` in TorchScript is a jit.Error.
_REFUSALS = (RuntimeError, IndexError, AssertionError, torch.jit.Error)


class TorchModule(ArrayModel):
    """An item is one row of the module's input, or a dict of rows by `forward`'s argument names.

    An answer is one row of its output, or a dict of rows if it has several.
    """

    _option_types: ClassVar[dict[str, type]] = {**ArrayModel._option_types, "datatypes": dict}

    def load(self, model_dir: Path, device: str) -> Any:
        self._check_options()
        kind = "file saved by torch.jit.save or torch.export.save"
        path = choose_file(module_files(model_dir), self.options.get("file"), kind, model_dir)
        datatypes = self.options.get("datatypes", {})
        if datatypes and is_exported(path):
            raise SetupError(f"handler: {path.name} records its own datatypes. Remove the option.")
        self._program = (
            Exported(path, device) if is_exported(path) else Scripted(path, device, datatypes)
        )
        self._inputs = self._program.inputs
        if self._program.example:
            self._offer_example(self._program.example)
        return self._accelerated(self._program.module)

    def _accelerated(self, module: Any) -> Any:
        if not needs_preparing(current_plan().settings):
            return accelerate_for(module, [])
        if not self.examples or self._overrides("preprocess"):
            rows = self._program.example
        else:
            item = self.examples[0]
            named = item if isinstance(item, dict) else {self._inputs[0].name: item}
            rows = {name: np.asarray(row) for name, row in named.items()}
        if not rows:
            raise SetupError(
                f"For {current_plan()}, this file needs an example of its input. "
                "Subclass TorchModule, and give it examples."
            )
        checked = {each.name: each.check(row) for each, row in self._by_input(rows)}
        least, most = self._program.batch_sizes
        sizes = (min(max(least, 2), most), least)
        return accelerate_for(module, [self._call_for(module, checked, size) for size in sizes])

    def _call_for(self, module: Any, rows: Rows, size: int) -> Call:
        """The arguments with which the module answers a batch of this item."""
        calls = []

        def note(*args: Any, **kwargs: Any) -> Any:
            calls.append((args, kwargs))
            return module(*args, **kwargs)

        batch = {name: torch.from_numpy(np.stack([row] * size)) for name, row in rows.items()}
        with torch.no_grad():
            self._program.call(note, {name: each.to(self.device) for name, each in batch.items()})
        return calls[-1]

    def preprocess(self, item: np.ndarray | dict[str, np.ndarray]) -> Rows:
        rows = {each.name: each.check(row) for each, row in self._by_input(item)}
        self._check_size(self.cost(rows))
        return rows

    def _run(self, stacked: dict[str, np.ndarray], count: int) -> list[Any]:
        least, most = self._program.batch_sizes
        answers: list[Any] = []
        for start in range(0, count, most):
            size = min(most, count - start)
            tensors = {
                name: torch.from_numpy(_filled(rows[start : start + size], least)).to(self.device)
                for name, rows in stacked.items()
            }
            outputs = self._program.call(self.model, tensors)
            outputs = pytree.tree_map_only(torch.Tensor, torch.Tensor.cpu, outputs)
            answers += split_rows(outputs, max(size, least))[:size]
        return answers

    def _refusal(self, error: Exception) -> str | None:
        return last_line(error) if isinstance(error, _REFUSALS) else None


def _filled(rows: np.ndarray, least: int) -> np.ndarray:
    """For a fixed batch size. Copies of a real row are valid input, where zeros may not be."""
    missing = least - len(rows)
    return np.concatenate([rows, rows[-1:].repeat(missing, axis=0)]) if missing > 0 else rows
