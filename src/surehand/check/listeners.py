"""The addresses that TorchServe would listen on with a given config."""

from __future__ import annotations

import re
from dataclasses import dataclass

from surehand.torchserve_files import defaults, keys
from surehand.torchserve_files.generator.properties import is_loopback
from surehand.torchserve_files.location import Location
from surehand.torchserve_files.properties import Config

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
    for api, default in defaults.HTTP_PORTS.items():
        address = config.text(f"{api}_address", f"http://{defaults.HOST}:{default}")
        match = re.fullmatch(keys.ADDRESS.pattern, address)
        if (
            match
            and match["host"]
            and (api != "metrics" or config.is_on("enable_metrics_api", True))
        ):
            port = int(
                match["number"] or defaults.SCHEME_PORTS[address.lower().partition(":")[0]][api]
            )
            found[api] = Listener(match["host"], port, place(f"{api}_address"))
    for api, default in defaults.GRPC_PORTS.items():
        port_key, host_key = f"grpc_{api}_port", f"grpc_{api}_address"
        number, host = config.text(port_key, str(default)), config.text(host_key, defaults.HOST)
        if keys.PORT.accepts(number) and keys.HOST.accepts(host):
            found[f"gRPC {api}"] = Listener(host, int(number), place(host_key, port_key))
    return found
