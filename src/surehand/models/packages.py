"""The packages that a model's folder needs, besides those of its handler.

The command line imports this module, so it reads files and imports no library.
"""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

from surehand.models.base import check_installed, read_object
from surehand.models.huggingface.peft_folders import adapter_folders

_EXTRAS = {"peft": "peft"}
# transformers can use any of a method's modules, and names the missing one itself.
_QUANTISERS = {
    "awq": ("awq", "gptqmodel"),
    "gptq": ("auto_gptq", "gptqmodel", "optimum"),
    "quanto": ("optimum",),
}
_TOKENIZER_FILES = {
    "*.model": ("sentencepiece", "tiktoken"),
    "*.spm": ("sentencepiece", "sacremoses"),
    "*.tiktoken": ("tiktoken",),
    "language_model": ("kenlm", "pyctcdecode"),
}
_TOKENIZER_CLASSES = {
    "BertJapanese": ("fugashi", "ipadic", "unidic_lite"),
    "BioGpt": ("sacremoses",),
    "Flaubert": ("sacremoses",),
    "FSMT": ("sacremoses",),
    "XLMTokenizer": ("sacremoses",),
}


def required_modules(folder: Path) -> set[str]:
    """Return the modules without which the model would not load, or would answer wrongly."""
    modules = {"peft"} if adapter_folders(folder) else set()
    if _is_timm(folder):
        modules.add("timm")
    return modules


def check_folder_packages(folder: Path) -> None:
    for module in sorted(required_modules(folder)):
        check_installed(module, _EXTRAS.get(module, ""))


def possible_modules(folder: Path) -> set[str]:
    """Return the modules that the model uses if they are installed, which `pack` then lists."""
    return {*required_modules(folder), *_optional_modules(folder)}


def has_own_code(folder: Path) -> bool:
    """Return whether the model's settings name classes in its own Python files."""
    return any("auto_map" in read_object(file) for file in folder.glob("*config.json"))


def _is_timm(folder: Path) -> bool:
    config = read_object(folder / "config.json")
    return "pretrained_cfg" in config or config.get("model_type") == "timm_wrapper"


def _optional_modules(folder: Path) -> Iterator[str]:
    config = read_object(folder / "config.json")
    # DETR and its relatives get their backbone from timm, unless they say otherwise.
    has_backbone = config.get("backbone") and config.get("use_timm_backbone") is not False
    if has_backbone or "timm" in str(config.get("backbone_config")):
        yield "timm"
    if isinstance(quantiser := config.get("quantization_config"), dict):
        method = str(quantiser.get("quant_method", "bitsandbytes")).replace("-", "_")
        yield from ("accelerate", *_QUANTISERS.get(method, (method,)))
    processors = [read_object(file) for file in folder.glob("*processor_config.json")]
    if "sampling_rate" in str(processors):
        yield from ("soundfile", "soxr")
    for pattern, modules in _TOKENIZER_FILES.items():
        if any(folder.glob(pattern)):
            yield from modules
    tokenizer = str(read_object(folder / "tokenizer_config.json").get("tokenizer_class"))
    for prefix, modules in _TOKENIZER_CLASSES.items():
        if tokenizer.startswith(prefix):
            yield from modules
