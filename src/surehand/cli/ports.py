"""Addresses to listen on."""

from __future__ import annotations

import errno
import random
import socket
from contextlib import suppress
from typing import NamedTuple

from surehand.core.errors import SetupError, quote

_BACKLOG = 2048
# These lie below the ephemeral range, where any outgoing connection could take a port first.
_UNASSIGNED_PORTS = range(10_000, 30_000)
_TRIES = 200


class Address(NamedTuple):
    host: str
    port: int

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    def for_clients(self) -> Address:
        return Address({"0.0.0.0": "127.0.0.1", "::": "::1"}.get(self.host, self.host), self.port)


def address_of(listener: socket.socket) -> Address:
    return Address(*listener.getsockname()[:2])


def listen(address: Address, flag: str) -> socket.socket:
    """Bind a socket. Call this before anything slow, so that a port in use is reported at once."""
    try:
        choices = socket.getaddrinfo(
            address.host.strip("[]"), address.port, type=socket.SOCK_STREAM
        )
        family, _, _, _, target = min(choices, key=lambda choice: choice[0] != socket.AF_INET)
        listener = socket.create_server(target, family=family, backlog=_BACKLOG)
    except (OSError, UnicodeError) as error:
        code = getattr(error, "errno", None)
        if code == errno.EADDRINUSE:
            raise SetupError(
                f"Port {address.port} is in use: choose another with {flag}."
            ) from None
        if code == errno.EACCES:
            raise SetupError(
                f"Port {address.port} needs root: choose another with {flag}."
            ) from None
        raise SetupError(
            f"{quote(address.host)} is not an address of this machine: check --host."
        ) from None
    # Accepted sockets inherit this. Without it, each reply on a kept connection waits 40 ms.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def free_ports(count: int) -> list[int]:
    """Find ports that are free now, for another process to bind in a few seconds."""
    ports: list[int] = []
    for port in random.SystemRandom().sample(_UNASSIGNED_PORTS, _TRIES):
        with suppress(OSError), socket.create_server(("127.0.0.1", port)):
            ports.append(port)
        if len(ports) == count:
            return ports
    raise SetupError("Found no free port on 127.0.0.1. Check that loopback is up.")
