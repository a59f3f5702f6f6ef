"""The text and image classifiers, which turn logits into labels as the pipelines do."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal, TypedDict

from surehand.core.acceleration.plan import after_load
from surehand.core.engine.stepper import usage_of
from surehand.core.errors import InvalidInput
from surehand.core.tasks import Task, serves, unfit_tasks
from surehand.models.base import in_groups, read_json
from surehand.models.huggingface.image_inputs import match_channels, sample_images
from surehand.models.huggingface.image_prefetching import Pixels, PrefetchingImageModel
from surehand.models.huggingface.prefetching import PrefetchingModel
from surehand.models.huggingface.pretrained import loading
from surehand.models.huggingface.text import BatchedModel, EncoderModel, Tokens, tokens_read
from surehand.models.images import example_image
from surehand.models.item_keys import check_keys

Activation = Literal["softmax", "sigmoid", "none"]


class Label(TypedDict):
    label: str
    score: float


def scores_of(rows: list[Any], config: Any, activation: Activation | None) -> list[list[float]]:
    import torch

    logits = torch.stack(rows).float()
    activation = activation or _default_activation(config)
    if activation != "none":
        logits = logits.softmax(-1) if activation == "softmax" else logits.sigmoid()
    return logits.tolist()


def _default_activation(config: Any) -> Activation:
    if config.problem_type == "regression":
        return "none"
    is_independent = config.problem_type == "multi_label_classification"
    return "sigmoid" if is_independent or config.num_labels == 1 else "softmax"


def _decision_rule(config: Any) -> str | None:
    by_problem = {"regression": None, "multi_label_classification": "each"}
    return by_problem.get(config.problem_type, "best")


def check_label_count(top_k: int | None) -> None:
    if top_k is not None and top_k < 1:
        raise InvalidInput("top_k must be 1 or more, or null for every label")


def best_labels(scores: list[float], config: Any, top_k: int | None) -> list[Label]:
    check_label_count(top_k)
    ranked = sorted(range(len(scores)), key=scores.__getitem__, reverse=True)
    names = config.id2label
    return [Label(label=str(names[index]), score=scores[index]) for index in ranked[:top_k]]


class TextPair(TypedDict):
    text: str
    text_pair: str


class _TextField(TypedDict):
    text: str


class TextOrPair(_TextField, total=False):
    text_pair: str


@serves("rerank")
class TextClassifier(PrefetchingModel, EncoderModel, BatchedModel):
    """Answers as the text-classification pipeline does: `{"label": "POSITIVE", "score": 0.99}`.

    With `top_k`, an answer is a list of that many labels, the best first; null gives them all.
    """

    examples: Sequence[Any] = ("A warm, sharp and very funny film.",)
    _auto_class = "AutoModelForSequenceClassification"

    def _decides(self, network: Any) -> str | None:
        return _decision_rule(network.config)

    def preprocess(self, item: str | tuple[str, str] | TextOrPair) -> Tokens:
        if isinstance(item, str):
            return self._tokenize(item)
        if not isinstance(item, dict):
            return self._tokenize(*item)
        check_keys(self, item, ("text", "text_pair"))
        if "text_pair" in item:
            return self._tokenize(item["text"], item["text_pair"])
        return self._tokenize(item["text"])

    def predict(
        self, batch: list[Tokens], function_to_apply: Activation | None = None
    ) -> list[list[float]]:
        config = self.model.config
        # BART and T5 refuse a batch whose rows differ in their number of end tokens.
        end = config.eos_token_id if config.is_encoder_decoder else -1
        ends = [tokens["input_ids"].count(end) for tokens in batch]
        return scores_of(self._logits_as_if_alone(batch, ends), config, function_to_apply)

    def postprocess(self, scores: list[float], top_k: int | None = 0) -> Label | list[Label]:
        if top_k == 0:
            return best_labels(scores, self.model.config, 1)[0]
        return best_labels(scores, self.model.config, top_k)


usage_of.register(TextClassifier, tokens_read)


@unfit_tasks.register(TextClassifier)
def _unfit(handler: TextClassifier) -> list[Task]:
    """Many cross-encoders are saved as plain classifiers with one label."""
    config = getattr(handler.model, "config", None)  # A subclass may load any kind of model.
    return [] if getattr(config, "num_labels", None) == 1 else ["rerank"]


class ImageClassifier(PrefetchingImageModel):
    """Answers as the image-classification pipeline does, with the `top_k` best labels."""

    _gpu_budget = 128 * 224 * 224

    @property
    def _cpu_budget(self) -> int:  # type: ignore[override]
        """With more than an image for each thread, a layer's output no longer fits in the cache."""
        import torch

        return min(torch.get_num_threads(), 8) * 224 * 224

    def load(self, model_dir: Path, device: str) -> Any:
        with loading(self, model_dir, device, is_probed=True) as folder:
            from transformers import AutoImageProcessor, AutoModelForImageClassification

            processor = AutoImageProcessor.from_pretrained(folder, **self._source)
            model = AutoModelForImageClassification.from_pretrained(
                folder, **_timm_settings(folder), **self._source
            )
        self.processor = match_channels(processor, model.config)
        if not self._overrides("examples"):
            self.examples = [example_image()]

        def make_batch(count: int) -> Any:
            return self.processor(images=sample_images()[:count], return_tensors="pt")

        def speed_up() -> None:
            from surehand.core.acceleration.image_networks import optimise_image_classifier

            is_customised = any(map(self._overrides, ("load", "preprocess", "predict", "_logits")))
            rule = _decision_rule(model.config)
            optimise_image_classifier(model, make_batch, rule, is_customised)

        after_load(speed_up)
        return model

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


def _timm_settings(folder: Path) -> dict[str, Any]:
    """timm saves a fine-tuned model's `num_classes` twice, which transformers cannot load."""
    arguments = read_json(folder / "config.json").get("model_args")
    if not isinstance(arguments, dict) or "num_classes" not in arguments:
        return {}
    return {"model_args": {name: each for name, each in arguments.items() if name != "num_classes"}}
