"""Finds the files that `pack` prepared for a runtime and precision, or else prepares them."""

from __future__ import annotations

import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import torch

from surehand.core.acceleration.plan import current_plan
from surehand.core.acceleration.tf32 import full_float32
from surehand.core.logs import logger
from surehand.core.scratch import scratch_folder

REFERENCES = "references.pt"
"""The reference answers. They are written last, so a folder that has them is complete."""


@contextmanager
def prepared_folder(
    prepare: Callable[[Path], None], matches_weights: Callable[[Path], bool]
) -> Iterator[Path]:
    """Yield the folder of the prepared files, and make them first if they are missing or stale."""
    plan = current_plan()
    saved = _saved_folder(plan.modules)
    if saved and (saved / REFERENCES).exists() and _is_current(saved, matches_weights):
        yield saved
    elif saved and plan.keeps:
        shutil.rmtree(saved, ignore_errors=True)  # An interrupted run may have left files.
        saved.mkdir(parents=True)
        prepare(saved)
        yield saved
    else:
        logger.info("Preparing %s. `surehand pack` does this once, ahead of every start.", plan)
        with scratch_folder() as scratch:
            prepare(scratch)
            yield scratch


def saved_inputs_of_next_module() -> list[torch.Tensor]:
    """Return an example of the tensors that the next module's saved files take, if it has any."""
    saved = _saved_folder(current_plan().modules + 1)
    with suppress(Exception):  # `prepared_folder` deals with missing and damaged files.
        if saved:
            return list(torch.load(saved / REFERENCES, "cpu", weights_only=True)[0][0])
    return []


def _saved_folder(number: int) -> Path | None:
    plan = current_plan()
    name = f"{number}-{plan.settings.runtime}-{plan.settings.precision}"
    return plan.folder / name if plan.folder else None


def _is_current(folder: Path, matches_weights: Callable[[Path], bool]) -> bool:
    with suppress(Exception), full_float32():
        if matches_weights(folder):
            return True
    logger.warning("Passing over %s, which was prepared from other weights or layers.", folder)
    return False
