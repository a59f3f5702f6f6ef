"""How many threads a worker's math libraries may use."""

from __future__ import annotations

import os
import sys

from surehand.core.devices.capacity import usable_cores

_THREAD_VARIABLES = (
    "OMP_NUM_THREADS",
    "MKL_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "RAYON_NUM_THREADS",
    "TF_NUM_INTRAOP_THREADS",
)


def limit_threads(wanted: int | None, workers: int) -> None:
    """Cap the math libraries, whether they are imported yet or not."""
    threads = wanted or max(1, usable_cores() // workers)
    if not wanted and ("OMP_NUM_THREADS" in os.environ or threads == os.cpu_count()):
        return  # The person's own choice, or torch's, which leaves out hyperthreads.
    os.environ.update(dict.fromkeys(_THREAD_VARIABLES, str(threads)))
    if "torch" in sys.modules:
        sys.modules["torch"].set_num_threads(threads)
