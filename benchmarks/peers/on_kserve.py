"""A custom predictor on stock KServe. Argument: the port.

KServe gathers requests in a sidecar on Kubernetes, so its Python server takes one at a time.
"""

from __future__ import annotations

import logging
import sys
from typing import Any

import kserve
from peer_model import Predictor, Setup


class Model(kserve.Model):
    def load(self) -> bool:
        self.predictor = Predictor(Setup.from_environment())
        self.ready = True
        return self.ready

    async def predict(self, payload: dict[str, Any], headers: Any = None) -> dict[str, Any]:
        return self.predictor.answer([payload])[0]


class OnLoopback(kserve.ModelServer):
    """KServe listens on every interface, and has no setting for it."""

    def setup_event_loop(self) -> None:
        self._rest_server.config.host = "127.0.0.1"
        super().setup_event_loop()


if __name__ == "__main__":
    logging.disable(logging.INFO)
    model = Model("model")
    model.load()
    server = OnLoopback(http_port=int(sys.argv[1]), enable_grpc=False, enable_latency_logging=False)
    server.start([model])
