"""A custom handler on stock TorchServe. Its archive holds the model folder and peer_model.py."""

from __future__ import annotations

import json
from dataclasses import replace
from typing import Any

from peer_model import Predictor, Setup


class Handler:
    def initialize(self, context: Any) -> None:
        folder = context.system_properties["model_dir"]
        self.predictor = Predictor(replace(Setup.from_environment(), folder=folder))

    def handle(self, rows: list[dict[str, Any]], context: Any) -> list[str]:
        # TorchServe would indent a dict, which is slower.
        return [json.dumps(reply) for reply in self.predictor.answer([row["body"] for row in rows])]
