"""Image classification with a transformers model."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from surehand.models.grouping import in_groups
from surehand.models.huggingface.labels import Activation, Label, best_labels, scores_of
from surehand.models.huggingface.pictures import example_picture, read_picture
from surehand.models.huggingface.pretrained import Pretrained, load_weights

Pixels = dict[str, Any]


class ImageClassifier(Pretrained):
    """Answers as the image-classification pipeline does, with the `top_k` best labels."""

    _cpu_budget = 8 * 224 * 224
    _gpu_budget = 128 * 224 * 224

    def load(self, model_dir: Path, device: str) -> Any:
        transformers = self._start_loading(model_dir, device)
        self.processor = transformers.AutoImageProcessor.from_pretrained(model_dir, **self._source)
        if not self._overrides("examples"):
            self.examples = [example_picture()]
        return load_weights(transformers.AutoModelForImageClassification, model_dir, **self._source)

    def preprocess(self, image: bytes) -> Pixels:
        pixels = self.processor(images=read_picture(image), return_tensors="pt")
        return dict(pixels.to(self.model.dtype))

    def cost(self, item: Pixels) -> int:
        """Pixels, as the model sees them."""
        height, width = item["pixel_values"].shape[-2:]
        return int(height * width)

    def predict(
        self, batch: list[Pixels], function_to_apply: Activation | None = None
    ) -> list[list[float]]:
        # Some processors keep an image's proportions, and padding would change its answer.
        shapes = [pixels["pixel_values"].shape for pixels in batch]
        logits = in_groups(self._logits, batch, shapes)
        return scores_of(logits, self.model.config, function_to_apply)

    def postprocess(self, scores: list[float], top_k: int | None = 5) -> list[Label]:
        return best_labels(scores, self.model.config, top_k)

    def _logits(self, batch: list[Pixels]) -> Any:
        import torch

        inputs = {name: torch.cat([each[name] for each in batch]) for name in batch[0]}
        return self.model(**{name: each.to(self.device) for name, each in inputs.items()}).logits
