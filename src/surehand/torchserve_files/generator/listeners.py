"""Where TorchServe listens, and so whether it asks for tokens."""

from __future__ import annotations

import ipaddress
import re
from dataclasses import dataclass

from surehand.core.errors import SetupError, quote

LOOPBACK = "127.0.0.1"


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


@dataclass(frozen=True)
class Listeners:
    host: str = LOOPBACK
    """For inference. Management is always on loopback."""
    inference: int = 8080
    management: int = 8081
    metrics: int = 8082
    grpc_inference: int = 7070
    grpc_management: int = 7071

    def __post_init__(self) -> None:
        if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9.-]{0,252}", self.host):
            raise SetupError(
                f"TorchServe cannot listen on {quote(self.host)}: give --host an IPv4 address or "
                "a name, with no port."
            )

    @property
    def need_tokens(self) -> bool:
        return not is_loopback(self.host)


# KServe's wrapper shares the container, and takes 8080 and 8081 itself.
BEHIND_WRAPPER = Listeners(inference=8085, management=8086)
