"""Stock KServe with a 100 ms async lookup for each item, all at once. Argument: the port."""

from __future__ import annotations

import asyncio
import logging
import sys
from typing import Any

import kserve
from on_kserve import OnLoopback


class Model(kserve.Model):
    async def predict(self, payload: dict[str, Any], headers: Any = None) -> dict[str, Any]:
        lookups = [asyncio.sleep(0.1, text) for text in payload["instances"]]
        return {"predictions": await asyncio.gather(*lookups)}


if __name__ == "__main__":
    logging.disable(logging.INFO)
    model = Model("model")
    model.ready = True
    server = OnLoopback(http_port=int(sys.argv[1]), enable_grpc=False, enable_latency_logging=False)
    server.start([model])
