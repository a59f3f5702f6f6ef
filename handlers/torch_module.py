"""A classifier saved by TorchScript or torch.export, which answers with its best class.

surehand serve handlers/torch_module.py --model-dir FOLDER

A labels.txt in the folder, with a name on each line, names the classes.
"""

from __future__ import annotations

from pathlib import Path
from typing import Any, TypedDict

import torch

from surehand import TorchModule


class Label(TypedDict):
    label: str
    score: float


class TorchClassifier(TorchModule):
    def load(self, model_dir: Path, device: str) -> Any:
        file = model_dir / "labels.txt"
        self.labels = file.read_text("utf-8").splitlines() if file.exists() else []
        return super().load(model_dir, device)

    def postprocess(self, logits: torch.Tensor) -> Label:
        scores = logits.softmax(-1)
        best = int(scores.argmax())
        label = self.labels[best] if self.labels else str(best)
        return Label(label=label, score=float(scores[best]))
