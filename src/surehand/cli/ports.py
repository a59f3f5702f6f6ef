"""Addresses to listen on."""

from __future__ import annotations

import errno
import socket
from contextlib import ExitStack
from typing import NamedTuple

from surehand.errors import SetupError, quote

_BACKLOG = 2048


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
    """Taken before anything slow, so that a clash is reported at once."""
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
    with ExitStack() as stack:
        held = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [address_of(each).port for each in held]
