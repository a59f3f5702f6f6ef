"""A scikit-learn classifier, which answers with the probability of each class by name.

surehand serve handlers/sklearn_model.py --model-dir FOLDER

If the pickle holds classes or functions of your own, put their module beside this file and import
it here, so that `surehand pack` includes it.
"""

from __future__ import annotations

from typing import Any

from surehand import SklearnModel


class Probabilities(SklearnModel):
    def predict(self, items: list[Any]) -> list[dict[str, float]]:  # type: ignore[override]
        names = [str(name) for name in self.model.classes_]
        return [dict(zip(names, row)) for row in super().predict(items, "predict_proba")]
