"""How TorchServe would have run a classic archive: one whose handler is not surehand's."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

from surehand.torchserve_files import defaults

BY_ROUTE = "auto"
"""An envelope of surehand's own: `kserve` on the v1 routes and `kservev2` on the v2 routes."""


@dataclass(frozen=True)
class Registration:
    """Only what no setting of surehand's holds. Workers, timeouts and limits become settings."""

    handler: str
    """As in the manifest: `module[.py][:function]`, or a built-in name."""
    batch_size: int = defaults.BATCH_SIZE
    max_batch_delay: int = defaults.MAX_BATCH_DELAY
    """In milliseconds. It is reported, but never waited for."""
    startup_timeout: int = defaults.STARTUP_TIMEOUT
    job_queue_size: int = defaults.JOB_QUEUE_SIZE
    envelope: str = ""
    decodes_input: bool = True
    limits_image_pixels: bool = True
    metrics_config: Path | None = None

    def envelope_on(self, *, is_v2: bool) -> str:
        if self.envelope == BY_ROUTE:
            return "kservev2" if is_v2 else "kserve"
        return self.envelope
