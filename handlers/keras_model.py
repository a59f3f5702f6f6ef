"""A Keras image classifier that ends in a softmax, which answers with its best classes.

surehand serve handlers/keras_model.py --model-dir FOLDER

Send an image as an upload or as base64. If the model was trained on pixels from 0 to 1 and has no
Rescaling layer, set `rescale: 0.00392157` in the handler: section of model-config.yaml.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from surehand import InvalidInput, KerasModel


class KerasClassifier(KerasModel):
    def postprocess(self, scores: np.ndarray, top_k: int = 3) -> list[dict[str, Any]]:
        if top_k < 1:
            raise InvalidInput("top_k must be 1 or more")
        names = self.options.get("labels") or range(len(scores))
        best = np.argsort(-scores)[:top_k]
        return [{"label": str(names[index]), "score": scores[index]} for index in best]
