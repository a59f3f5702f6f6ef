"""The profile and machine that a config is tuned for. `--help` imports this, so keep it light."""

from __future__ import annotations

import re
from dataclasses import dataclass
from enum import Enum

from surehand.core.devices.resources import usable_cores, usable_memory
from surehand.core.errors import SetupError, counted, quote

# The resources that KServe's stock TorchServe runtime gives a pod.
_POD_CORES = 1
_POD_MEMORY = 2 * 2**30


class Profile(str, Enum):
    cpu = "cpu"
    gpu = "gpu"
    latency = "latency"
    throughput = "throughput"
    kserve = "kserve"


@dataclass(frozen=True)
class Target:
    profile: Profile | None
    """Without a profile the config suits any machine: one worker, on a GPU if there is one."""
    cores: int
    gpus: int
    memory: int

    def __str__(self) -> str:
        if not self.profile:
            return "No profile: for any machine."
        machine = f"{counted(self.cores, 'core')}, {counted(self.gpus, 'GPU')}"
        return f"The {self.profile.value} profile, for {machine} and {size(self.memory)} of memory."


def find_target(
    profile: Profile | None = None,
    cores: int | None = None,
    gpus: int | None = None,
    memory: int | None = None,
) -> Target:
    """Fill in what is not given from this machine, or from a pod's defaults for `kserve`."""
    if profile is Profile.kserve:
        return Target(profile, cores or _POD_CORES, gpus or 0, memory or _POD_MEMORY)
    if profile in (None, Profile.cpu):
        gpus = 0
    elif gpus is None:
        from surehand.core.devices.selection import count_gpus

        gpus = max(count_gpus(), int(profile is Profile.gpu))
    return Target(profile, cores or usable_cores(), gpus, memory or usable_memory())


def size(amount: int) -> str:
    return f"{amount / 1e9:,.1f} GB" if amount >= 1e9 else f"{amount / 1e6:.0f} MB"


def parse_size(text: str | None, flag: str) -> int | None:
    """Parse a size written as 16GB or 2GiB, or as Kubernetes' 16G or 2Gi. It needs a unit."""
    if text is None:
        return None
    match = re.fullmatch(r"([0-9]{1,9}(?:\.[0-9]+)?) *([kmgt])(i?)b?", text.strip().lower())
    if match:
        number, prefix, binary = match.groups()
        if amount := int(float(number) * (1024 if binary else 1000) ** ("kmgt".index(prefix) + 1)):
            return amount
    raise SetupError(f"{flag} must be a size with a unit, such as 500MB or 2Gi, not {quote(text)}.")
