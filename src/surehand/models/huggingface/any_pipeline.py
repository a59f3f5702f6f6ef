"""The handler for every other task, which runs transformers' own pipeline for it."""

from __future__ import annotations

import sys
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Literal, NamedTuple

from surehand.core.acceleration.packed_linear import pack_linear_layers
from surehand.core.acceleration.plan import after_load
from surehand.core.engine.stepper import usage_of
from surehand.core.errors import InvalidInput, SetupError, quote, suggest
from surehand.core.pieces import Usage
from surehand.core.schema.signature import withhold_parameters
from surehand.core.tasks import Task, serves, unfit_tasks
from surehand.models.base import check_range
from surehand.models.huggingface import pipeline_items as items
from surehand.models.huggingface.classifiers import Activation
from surehand.models.huggingface.decoding.parameters import MAX_NEW_TOKENS
from surehand.models.huggingface.generators import apply_stop_strings
from surehand.models.huggingface.pretrained import Pretrained, check_tokenizer, loading
from surehand.models.huggingface.speech import WHISPER, SpeechReader
from surehand.models.huggingface.tasks import task_of
from surehand.models.huggingface.token_classifier import Aggregation
from surehand.models.huggingface.whisper_speed import speed_up_whisper
from surehand.models.images import to_png
from surehand.models.item_keys import check_keys

if TYPE_CHECKING:
    from surehand.models.huggingface.pipeline_batching import PipelineBatcher

_MAX_LABELS = 100
_TEXT_TO_TEXT = ("translation", "summarization", "text2text-generation")
_THRESHOLDS = ("threshold", "mask_threshold", "overlap_mask_area_threshold")
_RANGES = {
    "top_k": (1, 100),
    "max_new_tokens": (1, MAX_NEW_TOKENS),
    "max_answer_len": (1, 512),
    **dict.fromkeys(_THRESHOLDS, (0, 1)),
}


class _PipelineTask(NamedTuple):
    reader: type[items.ItemReader]
    parameters: tuple[str, ...] = ()
    """The parameters that a request may set."""
    fixed: tuple[tuple[str, Any], ...] = ()


_TRUNCATING = (("truncation", True),)
_ZERO_SHOT = ("candidate_labels", "hypothesis_template")
_LABELS = ("top_k", "function_to_apply")
_TASKS = {
    "fill-mask": _PipelineTask(items.MaskedTextReader, ("top_k", "targets")),
    "feature-extraction": _PipelineTask(items.TruncatedTextReader, fixed=_TRUNCATING),
    "text-classification": _PipelineTask(items.TruncatedTextReader, _LABELS, _TRUNCATING),
    "token-classification": _PipelineTask(
        items.EntityTextReader, ("aggregation_strategy", "ignore_labels")
    ),
    "zero-shot-classification": _PipelineTask(
        items.TruncatedTextReader, (*_ZERO_SHOT, "multi_label")
    ),
    "text-to-audio": _PipelineTask(items.TextReader),
    "table-question-answering": _PipelineTask(items.TableReader),
    "document-question-answering": _PipelineTask(
        items.DocumentReader, ("top_k", "max_answer_len", "handle_impossible_answer")
    ),
    "image-classification": _PipelineTask(items.ImageReader, _LABELS),
    "image-feature-extraction": _PipelineTask(items.ImageFeatureReader, ("pool",)),
    "image-segmentation": _PipelineTask(items.SegmentationReader, ("subtask", *_THRESHOLDS)),
    "depth-estimation": _PipelineTask(items.SmallImageReader),
    "object-detection": _PipelineTask(items.ImageReader, ("threshold",)),
    "zero-shot-image-classification": _PipelineTask(items.ImageReader, _ZERO_SHOT),
    "zero-shot-object-detection": _PipelineTask(
        items.ImageReader, ("candidate_labels", "threshold", "top_k")
    ),
    "image-text-to-text": _PipelineTask(items.ImageAndTextReader, ("max_new_tokens",)),
    "audio-classification": _PipelineTask(items.AudioReader, _LABELS),
    "automatic-speech-recognition": _PipelineTask(
        SpeechReader, ("language", "task", "return_timestamps", "return_language")
    ),
}
_PARAMETERS = {name for task in _TASKS.values() for name in task.parameters}
_TEXT_TASKS = {
    *("fill-mask", "feature-extraction", "text-classification", "token-classification"),
    "zero-shot-classification",
}
# In these tasks a pass reads one input, and its outputs have one row. The others generate, or pass
# the model a row for each label or each part of a document.
_BATCHED_TASKS = {
    *_TEXT_TASKS,
    *("image-classification", "image-feature-extraction"),
    *("image-segmentation", "depth-estimation", "object-detection", "audio-classification"),
}


@serves("transcriptions")
class AnyPipeline(Pretrained):
    """Answers with whatever the pipeline gives for one item. Images in it become PNG files.

    Items share a forward pass only where that leaves their answers the same.
    """

    _option_types: ClassVar[dict[str, type]] = {
        **Pretrained._option_types,
        "task": str,
        "parameters": dict,
        "max_audio_seconds": float,
    }
    # Some outputs are large: fill-mask has a vocabulary's logits for each token.
    _gpu_budget = 2048

    def load(self, model_dir: Path, device: str) -> Any:
        with loading(self, model_dir, device, is_probed=False) as folder:
            import transformers

            self._task_name = self._choose_task(folder, transformers.pipelines.TASK_ALIASES)
            trusted = self._source["trust_remote_code"]
            pipeline = transformers.pipeline(
                self._task_name, str(folder), device=device, trust_remote_code=trusted
            )
        self._task = _TASKS.get(self._task_name, _PipelineTask(items.ItemReader))
        if pipeline.tokenizer is not None:
            check_tokenizer(pipeline.tokenizer, model_dir)
        from surehand.core.acceleration.precision import apply_precision

        apply_precision(pipeline.model)
        is_whisper = getattr(pipeline, "type", None) == WHISPER
        if is_whisper:
            speed_up_whisper(pipeline)
        # Packing helps products with few rows. An image has too many patches to gain.
        if device == "cpu" and (is_whisper or self._task_name in _TEXT_TASKS):
            after_load(partial(_pack, pipeline))
        # Shared passes and reuse alter the pipeline during a call, and a subclass may use threads.
        has_one_caller = not self._overrides("predict")
        self.__batcher = _batcher_for(pipeline, self._task_name) if has_one_caller else None
        tokenizer = getattr(pipeline.processor, "tokenizer", pipeline.tokenizer)
        apply_stop_strings(pipeline.model, tokenizer)
        self._kind = self._task.reader(pipeline, self.options)
        if isinstance(self._kind, SpeechReader):
            self._kind.may_reuse = is_whisper and has_one_caller
        unused = self._kind.unused_parameters()
        own = tuple(name for name in self._task.parameters if name not in unused)
        self._task = self._task._replace(parameters=own)
        withhold_parameters(self, _PARAMETERS.difference(own))
        self._defaults = {**dict(self._task.fixed), **self.options.get("parameters", {})}
        if not self._overrides("examples") and not self._lacks_labels(self._defaults):
            self.examples = self._kind.examples()
        return pipeline

    def preprocess(self, item: str | bytes | dict[str, Any]) -> Any:
        if isinstance(item, dict):
            check_keys(self, item, self._kind.keys)
        return self._kind.read(item)

    def cost(self, item: Any, candidate_labels: list[str] | None = None) -> float:
        labels = candidate_labels or self._defaults.get("candidate_labels") or ()
        return _as_input(item).cost * max(1, len(labels))

    def predict(
        self,
        batch: list[Any],
        top_k: int | None = None,
        threshold: float | None = None,
        max_new_tokens: int | None = None,
        candidate_labels: list[str] | None = None,
        hypothesis_template: str | None = None,
        multi_label: bool | None = None,
        *,
        function_to_apply: Activation | None = None,
        targets: list[str] | None = None,
        aggregation_strategy: Aggregation | None = None,
        ignore_labels: list[str] | None = None,
        max_answer_len: int | None = None,
        handle_impossible_answer: bool | None = None,
        pool: bool | None = None,
        subtask: Literal["semantic", "instance", "panoptic"] | None = None,
        mask_threshold: float | None = None,
        overlap_mask_area_threshold: float | None = None,
        language: str | None = None,
        task: Literal["transcribe", "translate"] | None = None,
        return_timestamps: Literal[True, False, "word", "char"] | None = None,
        return_language: bool | None = None,
    ) -> list[Any]:
        parameters = self._checked(
            top_k=top_k,
            threshold=threshold,
            max_new_tokens=max_new_tokens,
            candidate_labels=candidate_labels,
            hypothesis_template=hypothesis_template,
            multi_label=multi_label,
            function_to_apply=function_to_apply,
            targets=targets,
            aggregation_strategy=aggregation_strategy,
            ignore_labels=ignore_labels,
            max_answer_len=max_answer_len,
            handle_impossible_answer=handle_impossible_answer,
            pool=pool,
            subtask=subtask,
            mask_threshold=mask_threshold,
            overlap_mask_area_threshold=overlap_mask_area_threshold,
            language=language,
            task=task,
            return_timestamps=return_timestamps,
            return_language=return_language,
        )
        calls = [partial(self._kind.run, _as_input(item), parameters) for item in batch]
        # A subclass's own input may be a list of inputs, and the library may be told to batch.
        is_plain = all(isinstance(item, (items.PipelineInput, str)) for item in batch)
        if self.__batcher and is_plain and not parameters.keys() & {"batch_size", "num_workers"}:
            return self.__batcher.run(calls)
        return [call() for call in calls]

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
        if name.startswith(_TEXT_TO_TEXT) and not self._overrides("preprocess"):
            raise SetupError(
                f"AnyPipeline does not run the task {quote(name)}. Remove the task option, so that "
                "TextToText serves the model. It takes src_lang and tgt_lang, or a prefix."
            )
        # An unknown pipeline might open its input as a path or a URL, so a subclass must validate
        # that input.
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
                check_range(name, value, *_RANGES[name])
        self._kind.check(given)
        template = given.get("hypothesis_template", "{}")
        # The template goes to str.format, where a field such as {:9999999999} would fill the
        # memory.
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
        check_range("the number of candidate_labels", len(labels), 1, _MAX_LABELS)
        for label in labels:
            # No pipeline's default template is longer than this one.
            self._kind.count((template or "This is a photo of {}.").format(label), "label")


@usage_of.register(AnyPipeline)
def _sound_heard(handler: AnyPipeline, item: Any, answer: Any) -> Usage | None:
    if not isinstance(item, items.PipelineInput) or not isinstance(handler._kind, SpeechReader):
        return None
    return Usage(audio_seconds=len(item.argument) / handler.model.feature_extractor.sampling_rate)


def _pack(pipeline: Any) -> None:
    import torch

    from surehand.core.acceleration.decoders import is_compiled

    # A subclass's `load` may have compiled the model, or replaced it with another runtime's.
    if isinstance(pipeline.model, torch.nn.Module) and not is_compiled(pipeline.model):
        pack_linear_layers(pipeline.model)


def _batcher_for(pipeline: Any, task: str) -> PipelineBatcher | None:
    from surehand.models.huggingface.pipeline_batching import PipelineBatcher

    is_batched = task in _BATCHED_TASKS or getattr(pipeline, "type", None) == "ctc"
    return PipelineBatcher(pipeline) if is_batched else None


def _as_input(item: Any) -> items.PipelineInput:
    """Wrap an item if a subclass's `preprocess` returned the pipeline's plain input."""
    return item if isinstance(item, items.PipelineInput) else items.PipelineInput(item, {}, 1)


def _with_pngs(answer: Any) -> Any:
    if isinstance(answer, dict):
        return {key: _with_pngs(value) for key, value in answer.items()}
    if isinstance(answer, list) and answer and not isinstance(answer[0], (int, float)):
        return [_with_pngs(value) for value in answer]
    pillow = sys.modules.get("PIL.Image")
    return to_png(answer) if pillow and isinstance(answer, pillow.Image) else answer


@unfit_tasks.register(AnyPipeline)
def _unfit(handler: AnyPipeline) -> list[Task]:
    return [] if isinstance(getattr(handler, "_kind", None), SpeechReader) else ["transcriptions"]
