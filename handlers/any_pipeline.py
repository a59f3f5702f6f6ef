"""Any Hugging Face pipeline: here, zero-shot classification with a model trained on MNLI.

surehand serve handlers/any_pipeline.py --model-dir facebook/bart-large-mnli
"""

from __future__ import annotations

from pathlib import Path
from typing import Any

from surehand import AnyPipeline


class TopicFinder(AnyPipeline):
    def load(self, model_dir: Path, device: str) -> Any:
        """Set default options. The `handler:` section of model-config.yaml overrides them."""
        self.options.setdefault("task", "zero-shot-classification")
        self.options.setdefault("parameters", {"candidate_labels": ["business", "film", "sport"]})
        return super().load(model_dir, device)
