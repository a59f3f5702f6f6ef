"""Any other task, through transformers' own pipeline for it."""

from __future__ import annotations

import sys
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

from surehand.core.errors import InvalidInput, SetupError, quote, suggest
from surehand.models.huggingface import pipeline_items as items
from surehand.models.huggingface.generation import MAX_NEW_TOKENS
from surehand.models.huggingface.limits import within
from surehand.models.huggingface.missing_weights import refuse_missing, refusing_random_heads
from surehand.models.huggingface.pictures import to_png
from surehand.models.huggingface.pretrained import Pretrained, check_tokenizer
from surehand.models.huggingface.tasks import task_of

_MAX_LABELS = 100
_RANGES = {"top_k": (1, 100), "threshold": (0, 1), "max_new_tokens": (1, MAX_NEW_TOKENS)}


class _Task(NamedTuple):
    kind: type[items.Kind]
    parameters: tuple[str, ...] = ()
    """Those that a request may set."""
    fixed: tuple[tuple[str, Any], ...] = ()


_TRUNCATING = (("truncation", True),)
_ZERO_SHOT = ("candidate_labels", "hypothesis_template")
_TASKS = {
    "fill-mask": _Task(items.MaskedText, ("top_k",)),
    "feature-extraction": _Task(items.TruncatedText, fixed=_TRUNCATING),
    "text-classification": _Task(items.TruncatedText, ("top_k",), _TRUNCATING),
    "token-classification": _Task(items.TruncatedText),
    "zero-shot-classification": _Task(items.TruncatedText, (*_ZERO_SHOT, "multi_label")),
    "text-to-audio": _Task(items.Text),
    "table-question-answering": _Task(items.Table),
    "document-question-answering": _Task(items.Document, ("top_k",)),
    "image-classification": _Task(items.Picture, ("top_k",)),
    "image-feature-extraction": _Task(items.Picture),
    "image-segmentation": _Task(items.SmallPicture, ("threshold",)),
    "depth-estimation": _Task(items.SmallPicture),
    "object-detection": _Task(items.Picture, ("threshold",)),
    "zero-shot-image-classification": _Task(items.Picture, _ZERO_SHOT),
    "zero-shot-object-detection": _Task(items.Picture, ("candidate_labels", "threshold", "top_k")),
    "image-text-to-text": _Task(items.PictureAndText, ("max_new_tokens",)),
    "audio-classification": _Task(items.Sound, ("top_k",)),
    "automatic-speech-recognition": _Task(items.Sound),
}


class AnyPipeline(Pretrained):
    """Answers with whatever the pipeline gives for one item. Images in it become PNG files.

    Items go through one at a time, because several pipelines let padding change their answers.
    """

    _option_types: ClassVar[dict[str, type]] = {
        **Pretrained._option_types,
        "task": str,
        "parameters": dict,
        "max_audio_seconds": float,
    }
    _gpu_budget = 2048  # Nothing is batched, so a larger chunk only keeps others waiting.

    def load(self, model_dir: Path, device: str) -> Any:
        transformers = self._start_loading(model_dir, device)
        self._task_name = self._choose_task(model_dir, transformers.pipelines.TASK_ALIASES)
        self._task = _TASKS.get(self._task_name, _Task(items.Kind))
        trusted = self._source["trust_remote_code"]
        with refusing_random_heads(model_dir) as missing:
            pipeline = transformers.pipeline(
                self._task_name, str(model_dir), device=device, trust_remote_code=trusted
            )
        if pipeline.tokenizer is not None:
            check_tokenizer(pipeline.tokenizer, model_dir)
        model = pipeline.model
        if type(model).__name__ not in (model.config.architectures or ()):
            # It was saved as another class, so even its body may not fit.
            keys = [key for key in missing.get(model, ()) if "pooler" not in key.split(".")]
            refuse_missing(keys, model, model_dir)
        self._kind = self._task.kind(pipeline, self.options)
        self._defaults = {**dict(self._task.fixed), **self.options.get("parameters", {})}
        if not self._overrides("examples") and not self._lacks_labels(self._defaults):
            self.examples = self._kind.examples()
        return pipeline

    def preprocess(self, item: str | bytes | dict[str, Any]) -> Any:
        return self._kind.read(item)

    def cost(self, item: Any, candidate_labels: list[str] | None = None) -> float:
        labels = candidate_labels or self._defaults.get("candidate_labels") or ()
        return _as_call(item).cost * max(1, len(labels))

    def predict(
        self,
        batch: list[Any],
        top_k: int | None = None,
        threshold: float | None = None,
        max_new_tokens: int | None = None,
        candidate_labels: list[str] | None = None,
        hypothesis_template: str | None = None,
        multi_label: bool | None = None,
    ) -> list[Any]:
        parameters = self._checked(
            top_k=top_k,
            threshold=threshold,
            max_new_tokens=max_new_tokens,
            candidate_labels=candidate_labels,
            hypothesis_template=hypothesis_template,
            multi_label=multi_label,
        )
        return [self._kind.run(_as_call(item), parameters) for item in batch]

    def postprocess(self, answer: Any) -> Any:
        return _with_pngs(answer)

    def _choose_task(self, model_dir: Path, aliases: dict[str, str]) -> str:
        name = self.options.get("task") or task_of(model_dir)
        if not name:
            raise SetupError(
                f"{model_dir} does not say which task its model is for. Name one with the task "
                "option, as in --set handler.task=feature-extraction."
            )
        name = aliases.get(name, name)
        # Nothing is known of what such a pipeline would open, so its input is a subclass's to vet.
        if name not in _TASKS and not self._overrides("preprocess"):
            raise SetupError(
                f"AnyPipeline cannot read items for the task {quote(name)}. "
                f"{suggest(name, _TASKS)} For another, subclass it and define preprocess."
            )
        return name

    def _checked(self, **parameters: Any) -> dict[str, Any]:
        given = {name: value for name, value in parameters.items() if value is not None}
        for name, value in given.items():
            if name not in self._task.parameters:
                hint = suggest(name, self._task.parameters)
                raise InvalidInput(f'{self._task_name} takes no parameter "{name}". {hint}')
            if name in _RANGES:
                within(name, value, *_RANGES[name])
        template = given.get("hypothesis_template", "{}")
        # It goes to str.format, where a field can ask for any amount of padding.
        if "{}" not in template or set("{}") & set(template.replace("{}", "", 1)):
            raise InvalidInput("hypothesis_template must hold {} once, and no other braces")
        merged = {**self._defaults, **given}
        if self._lacks_labels(merged):
            raise InvalidInput('the parameter "candidate_labels" is required, with a label or more')
        if given.keys() & _ZERO_SHOT:
            self._check_labels(merged["candidate_labels"], merged.get("hypothesis_template"))
        return merged

    def _lacks_labels(self, parameters: dict[str, Any]) -> bool:
        is_zero_shot = "candidate_labels" in self._task.parameters
        return is_zero_shot and not parameters.get("candidate_labels")

    def _check_labels(self, labels: list[str], template: str | None) -> None:
        within("the number of candidate_labels", len(labels), 1, _MAX_LABELS)
        for label in labels:
            # No pipeline's own template is longer than this one.
            self._kind.count((template or "This is a photo of {}.").format(label), "label")


def _as_call(item: Any) -> items.Call:
    """A subclass's `preprocess` may return the pipeline's input as it is."""
    return item if isinstance(item, items.Call) else items.Call(item, {}, 1)


def _with_pngs(answer: Any) -> Any:
    if isinstance(answer, dict):
        return {key: _with_pngs(value) for key, value in answer.items()}
    if isinstance(answer, list) and answer and not isinstance(answer[0], (int, float)):
        return [_with_pngs(value) for value in answer]
    pillow = sys.modules.get("PIL.Image")
    return to_png(answer) if pillow and isinstance(answer, pillow.Image) else answer
