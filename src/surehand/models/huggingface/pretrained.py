"""Loads what `save_pretrained` wrote, and refuses a model whose answers would be random."""

from __future__ import annotations

import threading
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any, ClassVar

from surehand.core.acceleration.plan import current_plan
from surehand.core.errors import SetupError
from surehand.models.base import ReadyMade, read_json, require

_GPU_BATCH_SIZE = 256

_patch_lock = threading.RLock()


class Pretrained(ReadyMade):
    """The base class of every handler whose model comes from `from_pretrained`."""

    _option_types: ClassVar[dict[str, type]] = {"trust_remote_code": bool}
    # These are the defaults of `max_batch_cost`. On a CPU, small chunks stay in the cache and need
    # little padding. A GPU needs large chunks to stay busy.
    _cpu_budget = 512
    _gpu_budget = 16_384

    def _start_loading(self, model_dir: Path, device: str) -> Any:
        """Check the options and the folder, set the chunk limits, and return `transformers`."""
        self._check_options()
        self._check_no_code(model_dir)
        self._suit_chunks_to(device)
        return require("transformers", extra="transformers")

    def _check_no_code(self, model_dir: Path) -> None:
        """Refuse custom_generate/generate.py: transformers 4 runs it even when untrusted."""
        if self._source["trust_remote_code"]:
            return
        # Some models keep parts in subfolders. The * pattern finds linked folders, which ** skips.
        for folders in ("**", "*"):
            for file in model_dir.glob(f"{folders}/custom_generate/generate.py"):
                raise SetupError(
                    f"Loading this model could run {file}. Remove that file or, if you trust it, "
                    "set trust_remote_code under handler: to true."
                )

    def _suit_chunks_to(self, device: str) -> None:
        """Set the chunk limits for the device, unless a subclass has set its own."""
        if self.max_batch_cost is None:
            self.max_batch_cost = self._cpu_budget if device == "cpu" else self._gpu_budget
        if device != "cpu" and not self._overrides("max_batch_size"):
            self.max_batch_size = _GPU_BATCH_SIZE

    @property
    def _source(self) -> dict[str, Any]:
        # If trust_remote_code is unset, transformers asks for it on the terminal.
        trusted = self.options.get("trust_remote_code", False)
        return {"local_files_only": True, "trust_remote_code": trusted}


def load_weights(auto_class: Any, model_dir: Path, *, is_probed: bool, **source: Any) -> Any:
    """Load a model, and refuse it if transformers had to fill any weights with random numbers."""
    model, missing = _from_pretrained(auto_class.from_pretrained, model_dir, is_probed, **source)
    check_no_missing_weights(missing, model, model_dir)
    return model


def first_device(model_dir: Path, is_probed: bool) -> str:
    """Return the device to load onto, which is the worker's unless a probe must run first.

    `is_probed` says that the handler compares half precision with float32. The reference answers
    come from the CPU, so that a GPU never has to hold the float32 weights.
    """
    return "cpu" if _converts_later(model_dir, is_probed) else current_plan().device


def _converts_later(model_dir: Path, is_probed: bool) -> bool:
    from surehand.core.acceleration.precision import half_dtype

    if not is_probed or not half_dtype():
        return False
    return not read_json(model_dir / "config.json").get("quantization_config")


def _from_pretrained(
    load: Any, source: Any, is_probed: bool, *arguments: Any, **keywords: Any
) -> tuple[Any, list[str]]:
    """Load a model in the configured precision onto its device. Also return its missing keys."""
    from surehand.core.acceleration.precision import half_dtype

    folder = Path(source, keywords.get("subfolder") or "")
    given = keywords.pop("torch_dtype", None) or keywords.get("dtype")
    if current_plan().settings.precision == "native" or _converts_later(folder, is_probed):
        keywords["dtype"] = given or "auto"  # The default of transformers 4 is float32.
    else:
        keywords["dtype"] = half_dtype() or "float32"
    device = first_device(folder, is_probed)
    # A quantised model chooses its kernels for the device that it is loaded onto. transformers
    # takes a device only if accelerate is installed, which its quantisers need too.
    is_direct = device != "cpu" and find_spec("accelerate")
    if is_direct:
        keywords["device_map"] = {"": device}
    model, info = load(source, *arguments, output_loading_info=True, **keywords)
    # transformers 4 records even a map with one device, and its pipelines then refuse any device.
    vars(model).pop("hf_device_map", None)
    if device != "cpu" and not is_direct:
        model.to(device)
    return model, list(info["missing_keys"])


def check_tokenizer(tokenizer: Any, model_dir: Path) -> None:
    """Refuse the empty tokenizer that transformers 5 creates when its files are missing."""
    # T5's empty tokenizer has one ordinary token, the word boundary.
    if len(tokenizer) <= len(tokenizer.all_special_tokens) + 1:
        raise SetupError(f"{model_dir} has no tokenizer. Add it with tokenizer.save_pretrained.")


def check_no_missing_weights(keys: Collection[str], model: Any, model_dir: Path) -> None:
    if keys:
        raise SetupError(
            f"{model_dir} has no weights for {min(keys)}, so the answers would "
            f"be random. Use a model that was trained as {type(model).__name__}."
        )


@contextmanager
def checking_head_weights(model_dir: Path, is_probed: bool) -> Iterator[dict[Any, list[str]]]:
    """Do as `loading_weights` does, and refuse any model whose head has random weights."""
    with loading_weights(is_probed) as missing:
        yield missing
    for model, keys in missing.items():
        check_no_missing_weights(_head_weights(model).intersection(keys), model, model_dir)


@contextmanager
def loading_weights(is_probed: bool) -> Iterator[dict[Any, list[str]]]:
    """Give each model that a library loads in this block its precision and device.

    It yields a dict from each model to all of its missing keys. Pipelines and SimpleTransformers
    have no API that reports those keys, and loading a second copy would double the memory, so this
    patches `PreTrainedModel.from_pretrained` while the block runs.
    """
    from transformers import PreTrainedModel

    missing: dict[Any, list[str]] = {}
    thread = threading.get_ident()

    def load(cls: Any, pretrained_model_name_or_path: Any, *arguments: Any, **keywords: Any) -> Any:
        source, wants_info = pretrained_model_name_or_path, keywords.get("output_loading_info")
        # With no source, the caller supplies the weights itself, as for a quantised model.
        if source is None or wants_info or threading.get_ident() != thread:
            return original.__func__(cls, source, *arguments, **keywords)
        keywords.pop("output_loading_info", None)
        own = partial(original.__func__, cls)
        model, keys = _from_pretrained(own, source, is_probed, *arguments, **keywords)
        missing[model] = keys
        return model

    base: Any = PreTrainedModel
    with _patch_lock:
        original = vars(base)["from_pretrained"]
        base.from_pretrained = classmethod(load)
        try:
            yield missing
        finally:
            base.from_pretrained = original


def _head_weights(model: Any) -> set[str]:
    """Name the head's weights. Published models often lack body weights that inference skips."""
    names = {name for name, _ in model.named_parameters()}
    if model.base_model is model:  # In T5, for example, the body is not a separate module.
        return {name for name in names if name.startswith(("lm_head.", "classifier."))}
    # DPT's neck has a layer that it never calls, and that its checkpoints lack.
    return {name for name in names if not name.startswith((f"{model.base_model_prefix}.", "neck."))}
