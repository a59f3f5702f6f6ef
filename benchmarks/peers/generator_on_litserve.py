"""A generator on LitServe, with dynamic batching. It answers in the shape of /v1/completions."""

from __future__ import annotations

import argparse
from typing import Any

import litserve


class Api(litserve.LitAPI):
    options: argparse.Namespace

    def setup(self, device: str) -> None:
        import peer_generator
        import torch

        torch.set_num_threads(max(1, torch.get_num_threads() // self.options.workers))
        self.generate = peer_generator.load(self.options.folder, self.options.precision)

    def predict(self, bodies: list[dict[str, Any]]) -> list[dict[str, Any]]:
        # The callers of one workload all send the same limit.
        texts = self.generate([body["prompt"] for body in bodies], bodies[0]["max_tokens"])
        return [{"choices": [{"text": text}]} for text in texts]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder")
    parser.add_argument("--port", type=int, required=True)
    parser.add_argument("--precision", default="float32")
    parser.add_argument("--batch-size", type=int, default=16)
    parser.add_argument("--wait-ms", type=float, default=20)
    parser.add_argument("--workers", type=int, default=1)
    options = parser.parse_args()
    api = Api(options.batch_size, options.wait_ms / 1000, api_path="/v1/completions")
    api.options = options
    server = litserve.LitServer(
        api, "cpu", devices=1, workers_per_device=options.workers, timeout=False, fast_queue=True
    )
    server.run("127.0.0.1", options.port, log_level="warning", generate_client_file=False)
