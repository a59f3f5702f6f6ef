"""An ONNX classifier with one output of logits, which answers with its best class.

surehand serve handlers/onnx_model.py --model-dir FOLDER

To name the classes, list them as `labels` in the handler: section of model-config.yaml.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from surehand import OnnxModel


class OnnxClassifier(OnnxModel):
    def postprocess(self, logits: np.ndarray) -> dict[str, Any]:
        names = self.options.get("labels") or range(len(logits))
        score = 1 / np.exp(logits - logits.max()).sum()
        return {"label": str(names[int(logits.argmax())]), "score": score}
