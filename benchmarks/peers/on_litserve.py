"""LitServe, with dynamic batching and its ZeroMQ queue. Argument: the port."""

from __future__ import annotations

import sys
from typing import Any

import litserve
from peer_model import TIMEOUT_S, WAIT_MS, Predictor, Setup


class Api(litserve.LitAPI):
    def setup(self, device: str) -> None:
        self.predictor = Predictor(Setup.from_environment())

    def predict(self, bodies: list[dict[str, Any]]) -> list[dict[str, Any]]:
        return self.predictor.answer(bodies)


if __name__ == "__main__":
    setup = Setup.from_environment()
    api = Api(max_batch_size=setup.requests_together, batch_timeout=WAIT_MS / 1000)
    accelerator = setup.device.partition(":")[0]
    server = litserve.LitServer(api, accelerator, devices=1, timeout=TIMEOUT_S, fast_queue=True)
    server.run("127.0.0.1", int(sys.argv[1]), log_level="warning", generate_client_file=False)
