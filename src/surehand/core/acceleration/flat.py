"""Any module, as a function from tensors to tensors, which is what exporters take."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch.utils import _pytree as pytree

Call = tuple[tuple[Any, ...], dict[str, Any]]
"""Positional and named arguments."""


class _Form:
    """A nest of values, less its tensors."""

    def __init__(self, nest: Any) -> None:
        self._leaves, self._layout = pytree.tree_flatten(nest)
        self._leaves = [torch.Tensor if torch.is_tensor(each) else each for each in self._leaves]

    def __deepcopy__(self, memo: Any) -> _Form:
        return self  # It never changes, and torch warns when a layout is copied.

    def filled(self, tensors: Sequence[torch.Tensor]) -> Any:
        rest = iter(tensors)
        leaves = [next(rest) if each is torch.Tensor else each for each in self._leaves]
        return pytree.tree_unflatten(leaves, self._layout)

    def tensors_in(self, nest: Any) -> list[torch.Tensor] | None:
        """None if it differs in more than its tensors."""
        leaves, layout = pytree.tree_flatten(nest)
        is_same = layout == self._layout and all(
            torch.is_tensor(new) if old is torch.Tensor else type(new) is type(old) and new == old
            for new, old in zip(leaves, self._leaves)
        )
        return list(filter(torch.is_tensor, leaves)) if is_same else None

    def is_plain(self) -> bool:
        kinds = (type, type(None), bool, int, float, str)
        return torch.Tensor in self._leaves and all(isinstance(x, kinds) for x in self._leaves)


class Flat(torch.nn.Module):
    def __init__(self, module: torch.nn.Module, example: Call) -> None:
        super().__init__()
        self.module = module
        self.inputs = _Form(_in_order(example))
        self.outputs = _Form(module(*example[0], **example[1]))
        self.training = False

    def train(self, mode: bool = True) -> Flat:
        """Exporters set the mode, which a `torch.export` module refuses."""
        return self

    def tensors_of(self, call: Call) -> list[torch.Tensor] | None:
        return self.inputs.tensors_in(_in_order(call))

    def forward(self, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        positional, named = self.inputs.filled(tensors)
        outputs = pytree.tree_leaves(self.module(*positional, **named))
        return tuple(each for each in outputs if torch.is_tensor(each))


def _in_order(call: Call) -> Call:
    return tuple(call[0]), dict(sorted(call[1].items()))
