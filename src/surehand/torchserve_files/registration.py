"""How TorchServe would have registered a classic archive, one that was written for TorchServe."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

from surehand.torchserve_files import defaults

BY_ROUTE = "auto"
"""An envelope name that surehand adds: `kserve` on the v1 routes and `kservev2` on v2."""


@dataclass(frozen=True)
class Registration:
    """The values that have no surehand setting. Workers, timeouts and limits become settings."""

    handler: str
    """The manifest's handler: `module[.py][:function]`, or the name of one of TorchServe's."""
    batch_size: int = defaults.BATCH_SIZE
    max_batch_delay: int = defaults.MAX_BATCH_DELAY
    """The delay in milliseconds. The management API reports it, but surehand never waits."""
    startup_timeout: int = defaults.STARTUP_TIMEOUT
    job_queue_size: int = defaults.JOB_QUEUE_SIZE
    envelope: str = ""
    decodes_input: bool = True
    limits_image_pixels: bool = True
    metrics_config: Path | None = None
    is_continuous: bool = False
    """Whether `continuousBatching` is on."""

    def envelope_on(self, *, is_v2: bool) -> str:
        if self.envelope == BY_ROUTE:
            return "kservev2" if is_v2 else "kserve"
        return self.envelope
