"""The class and the pipeline task of a transformers model, told from its folder's files."""

from __future__ import annotations

import re
from pathlib import Path

from surehand.models.base import read_object
from surehand.models.huggingface.peft_folders import ADAPTER_CONFIG

# These architectures take more than text, although the name of their head does not say so. Each row
# is a prefix, a suffix and a task. In both tables, the first match wins.
_TASK_BY_FAMILY = (
    ("Tapas", "ForQuestionAnswering", "table-question-answering"),
    ("LayoutLM", "ForQuestionAnswering", "document-question-answering"),
    ("Whisper", "ForConditionalGeneration", "automatic-speech-recognition"),
    ("Moonshine", "ForConditionalGeneration", "automatic-speech-recognition"),
    ("Speech2Text", "ForConditionalGeneration", "automatic-speech-recognition"),
    ("", "SpeechEncoderDecoderModel", "automatic-speech-recognition"),
    ("", "VitsModel", "text-to-audio"),
    ("", "CLIPModel", "zero-shot-image-classification"),
    ("Siglip", "SiglipModel", "zero-shot-image-classification"),
    ("Siglip", "Siglip2Model", "zero-shot-image-classification"),
    ("Owl", "ForObjectDetection", "zero-shot-object-detection"),
    ("GroundingDino", "ForObjectDetection", "zero-shot-object-detection"),
    ("XLM", "WithLMHeadModel", "fill-mask"),
    ("Flaubert", "WithLMHeadModel", "fill-mask"),
)
_TASK_BY_HEAD = {
    "text-classification": ("ForSequenceClassification",),
    "token-classification": ("ForTokenClassification",),
    "question-answering": ("ForQuestionAnswering", "ForQuestionAnsweringSimple"),
    "text-generation": ("ForCausalLM", "LMHeadModel"),
    "text2text-generation": ("ForConditionalGeneration", "MTModel", "EncoderDecoderModel"),
    "fill-mask": ("ForMaskedLM",),
    "image-classification": ("ForImageClassification", "ForImageClassificationWithTeacher"),
    "object-detection": ("ForObjectDetection",),
    "image-segmentation": ("Segmentation",),
    "depth-estimation": ("ForDepthEstimation",),
    "audio-classification": ("ForAudioClassification",),
    "automatic-speech-recognition": ("ForCTC",),
}
_GENERATING = ("text-generation", "text2text-generation")
_TEXT_ONLY = (*_GENERATING, "text-classification", "token-classification", "question-answering")
_TASK_BY_ADAPTER_TYPE = {
    "SEQ_CLS": "text-classification",
    "TOKEN_CLS": "token-classification",
    "QUESTION_ANS": "question-answering",
    "CAUSAL_LM": "text-generation",
    "SEQ_2_SEQ_LM": "text2text-generation",
}


def task_of(folder: Path) -> str | None:
    """Return the pipeline task that the saved model was trained for, judged by its config.json."""
    config, name = read_object(folder / "config.json"), architecture_of(folder)
    for family, head, task in _TASK_BY_FAMILY:
        if name.startswith(family) and name.endswith(head):
            return task
    found = next((task for task, heads in _TASK_BY_HEAD.items() if name.endswith(heads)), None)
    if found in _GENERATING and "vision_config" in config:
        return "image-text-to-text"
    processor = read_object(folder / "preprocessor_config.json") if found in _TEXT_ONLY else None
    # The model takes images or audio, despite its head.
    if processor:
        is_audio = "sampling_rate" in processor and found == "text-classification"
        return "audio-classification" if is_audio else None
    if found == "text-generation" and config.get("is_encoder_decoder") is True:
        return "text2text-generation"  # The first T5 models are named WithLMHeadModel.
    return found


def is_for_entailment(folder: Path) -> bool:
    """Return whether a classifier has the label that the zero-shot pipeline looks for."""
    return "'entail" in str(read_object(folder / "config.json").get("id2label")).lower()


def architecture_of(folder: Path) -> str:
    """Return the name of the model's class, or "" if the folder gives none."""
    config = read_object(folder / "config.json")
    names = config.get("architectures")
    saved = names[0] if isinstance(names, list) and names and isinstance(names[0], str) else ""
    if not saved and "pretrained_cfg" in config:  # timm wrote it.
        return "TimmWrapperForImageClassification" if config.get("num_classes") else "TimmWrapper"
    return _with_adapters_head(saved, folder)


def _with_adapters_head(saved: str, folder: Path) -> str:
    """Return the class that an adapter was trained in, since config.json may be its base's."""
    adapter = read_object(folder / ADAPTER_CONFIG)
    # PEFT records either a task or, if it was given none, the class.
    task_type, mapping = str(adapter.get("task_type")), adapter.get("auto_mapping")
    if isinstance(mapping, dict) and isinstance(mapping.get("base_model_class"), str):
        return str(mapping["base_model_class"])
    family = re.split("For[A-Z]|(?:With)?LMHead|Model$", saved)[0]
    if task_type == "FEATURE_EXTRACTION":
        return f"{family}Model"
    task = _TASK_BY_ADAPTER_TYPE.get(task_type)
    if not task:
        return saved
    # People give either generating type to Whisper, and to models that read images.
    fitting = _GENERATING if task in _GENERATING else (task,)
    is_saved_so = any(saved.endswith(_TASK_BY_HEAD[each]) for each in fitting)
    return saved if is_saved_so else family + _TASK_BY_HEAD[task][0]
