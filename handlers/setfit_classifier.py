"""A SetFit classifier that answers with an object.

surehand serve handlers/setfit_classifier.py --model-dir path/to/setfit-model
"""

from __future__ import annotations

from typing import Any

from surehand import SetFitClassifier


class Intent(SetFitClassifier):
    def postprocess(self, label: Any) -> dict[str, Any]:
        return {"label": label}
