"""Runs `seldon-core-microservice` on loopback. By itself it listens on every interface."""

import runpy
import socket
import sys
from pathlib import Path

import grpc._server

bind, add_port = socket.socket.bind, grpc._server._Server.add_insecure_port


def bind_to_loopback(listener, address):
    return bind(listener, ("127.0.0.1", address[1]) if isinstance(address, tuple) else address)


socket.socket.bind = bind_to_loopback
grpc._server._Server.add_insecure_port = lambda server, address: add_port(
    server, address.replace("0.0.0.0", "127.0.0.1")
)
del sys.path[0]  # This folder, which has a probe.py of its own
runpy.run_path(str(Path(sys.executable).with_name("seldon-core-microservice")), run_name="__main__")
