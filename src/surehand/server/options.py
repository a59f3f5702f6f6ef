"""Where the built-in server listens, and what it allows. These hold for all of its models."""

from __future__ import annotations

import ipaddress
import socket
from collections.abc import Sequence
from dataclasses import dataclass

from surehand.core.errors import SetupError
from surehand.server.auth import VARIABLE, ApiKey
from surehand.server.tls import Certificate


@dataclass(frozen=True)
class ServerOptions:
    listener: socket.socket
    management: socket.socket | None = None
    metrics: socket.socket | None = None
    grpc_port: int = 0
    key: ApiKey | None = None
    certificate: Certificate | None = None
    origins: Sequence[str] = ()
    watches: bool = False
    enables_model_api: bool = False
    max_loaded_models: int | None = None
    grpc_management_port: int | None = None

    @property
    def listeners(self) -> list[socket.socket]:
        return list(filter(None, [self.listener, self.management, self.metrics]))

    def check(self) -> None:
        host = self.listener.getsockname()[0]
        if self.enables_model_api and not (self.key or ipaddress.ip_address(host).is_loopback):
            raise SetupError(
                f"Registering a model runs its code, so on {host} --enable-model-api needs an API "
                f"key. Set {VARIABLE}, or leave out --host."
            )
