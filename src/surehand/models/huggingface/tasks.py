"""The pipeline task that a model was trained for, judged by its config.json."""

from __future__ import annotations

from pathlib import Path

from surehand.models.base import read_json

# Heads whose names hide that they take more than text. The first match wins, here and below.
_BY_FAMILY = (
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
_BY_HEAD = {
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


def task_of(folder: Path) -> str | None:
    config = read_json(folder / "config.json")
    names = config.get("architectures") if isinstance(config, dict) else None
    if not isinstance(names, list) or not names or not isinstance(names[0], str):
        return None
    name = names[0]
    for family, head, task in _BY_FAMILY:
        if name.startswith(family) and name.endswith(head):
            return task
    found = next((task for task, heads in _BY_HEAD.items() if name.endswith(heads)), None)
    if found in _GENERATING and "vision_config" in config:
        return "image-text-to-text"
    processor = read_json(folder / "preprocessor_config.json") if found in _TEXT_ONLY else None
    if processor and isinstance(processor, dict):  # It takes images or sound, whatever its head.
        is_audio = "sampling_rate" in processor and found == "text-classification"
        return "audio-classification" if is_audio else None
    if found == "text-generation" and config.get("is_encoder_decoder") is True:
        return "text2text-generation"  # The first T5 models are named WithLMHeadModel.
    return found
