"""How many workers TorchServe really runs for a model. It tells a worker nothing of the others."""

from __future__ import annotations

import os
from contextlib import suppress
from pathlib import Path


def count_workers(model_dir: Path) -> int:
    """This one included. 0 where there is no /proc, or this is no worker.

    The front end starts a model's workers together, in its folder, and each then imports torch.
    So all of them exist before any loads the model.
    """
    folder, parent, count = model_dir.resolve(), str(os.getppid()).encode(), 0
    for process in Path("/proc").glob("[0-9]*"):
        with suppress(OSError, IndexError):  # It has ended.
            count += (
                (process / "stat").read_bytes().rpartition(b")")[2].split()[1] == parent
                and b"model_service_worker" in (process / "cmdline").read_bytes()
                and (process / "cwd").readlink().is_relative_to(folder)
            )
    return count
