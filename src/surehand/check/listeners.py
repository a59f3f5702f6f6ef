"""Where a config has TorchServe listen."""

from __future__ import annotations

import re
from dataclasses import dataclass

from surehand.torchserve_files import keys
from surehand.torchserve_files.config import Config
from surehand.torchserve_files.generator.listeners import is_loopback
from surehand.torchserve_files.source import Location

# The port with no address, with an http address that has none, and with an https one.
_HTTP_PORTS = {
    "inference": (8080, 80, 443),
    "management": (8081, 8081, 8444),
    "metrics": (8082, 8082, 8445),
}
_GRPC_PORTS = {"inference": "7070", "management": "7071"}
_EVERYWHERE = ("0.0.0.0", "::", "[::]")


@dataclass(frozen=True)
class Listener:
    host: str
    port: int
    place: Location | None

    @property
    def is_public(self) -> bool:
        return bool(self.host) and "$$" not in self.host and not is_loopback(self.host.strip("[]"))

    def overlaps(self, other: Listener) -> bool:
        hosts = {each.host.lower().replace("localhost", "127.0.0.1") for each in (self, other)}
        return self.port == other.port != 0 and (len(hosts) == 1 or bool(hosts & {*_EVERYWHERE}))


def listeners_of(config: Config) -> dict[str, Listener]:
    def place(*names: str) -> Location | None:
        return next((config.in_effect[n].place for n in names if n in config.in_effect), None)

    found = {}
    for api, (usual, http, https) in _HTTP_PORTS.items():
        address = config.text(f"{api}_address", f"http://127.0.0.1:{usual}")
        match = re.fullmatch(keys.ADDRESS.pattern, address)
        if (
            match
            and match["host"]
            and (api != "metrics" or config.is_on("enable_metrics_api", True))
        ):
            port = int(match["number"] or (https if address.lower().startswith("https") else http))
            found[api] = Listener(match["host"], port, place(f"{api}_address"))
    for api, default in _GRPC_PORTS.items():
        port_key, host_key = f"grpc_{api}_port", f"grpc_{api}_address"
        number, host = config.text(port_key, default), config.text(host_key, "127.0.0.1")
        if keys.PORT.accepts(number) and keys.HOST.accepts(host):
            found[f"gRPC {api}"] = Listener(host, int(number), place(host_key, port_key))
    return found
