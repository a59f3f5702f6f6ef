"""mosec, with dynamic batching. Argument: the port."""

from __future__ import annotations

import sys
from typing import Any

import mosec
import orjson
from peer_model import TIMEOUT_S, WAIT_MS, Predictor, Setup


class Inference(mosec.Worker):
    def __init__(self) -> None:
        super().__init__()
        self.predictor = Predictor(Setup.from_environment())

    def forward(self, bodies: list[dict[str, Any]]) -> list[dict[str, Any]]:
        return self.predictor.answer(bodies)

    def serialize(self, reply: dict[str, Any]) -> bytes:
        return orjson.dumps(reply)  # mosec's default, the json module, is slow for vectors.


if __name__ == "__main__":
    # mosec takes these from the command line only.
    sys.argv[1:] = ["--port", sys.argv[1], "--address", "127.0.0.1", "--log-level", "warning"]
    sys.argv += ["--timeout", str(TIMEOUT_S * 1000)]
    server = mosec.Server()
    together = Setup.from_environment().requests_together
    server.append_worker(Inference, max_batch_size=together, max_wait_time=WAIT_MS)
    server.run()
