"""The one path by which every handler loads what `save_pretrained` wrote, through any library."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any, ClassVar

from surehand.core.acceleration.plan import current_plan
from surehand.core.errors import SetupError
from surehand.models.base import ReadyMade, check_installed, read_object
from surehand.models.damaged_files import naming_damaged_files
from surehand.models.huggingface.peft_loading import without_adapters
from surehand.models.huggingface.weight_checks import check_weights
from surehand.models.packages import check_folder_packages

_GPU_BATCH_SIZE = 256

_patch_lock = threading.RLock()


class Pretrained(ReadyMade):
    """The base class of every handler whose model comes from `from_pretrained`."""

    _option_types: ClassVar[dict[str, type]] = {"trust_remote_code": bool, "unused_weights": list}
    # These are the defaults of `max_batch_cost`. On a CPU, small chunks stay in the cache and need
    # little padding. A GPU needs large chunks to stay busy.
    _cpu_budget = 512
    _gpu_budget = 16_384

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


@contextmanager
def loading(
    handler: Pretrained, model_dir: Path, device: str, *, is_probed: bool
) -> Iterator[Path]:
    """Check the options and the folder, and yield the folder that the library should load.

    Each network that is loaded in this block gets its precision, its device and its adapter, and is
    refused unless its weights are whole. See `first_device` for `is_probed`.
    """
    handler._check_options()
    if not handler._source["trust_remote_code"]:
        _check_no_code(model_dir)
    check_installed("transformers", extra="transformers")
    check_folder_packages(model_dir)
    handler._suit_chunks_to(device)
    unused = [str(name) for name in handler.options.get("unused_weights", ())]

    with naming_damaged_files(model_dir), without_adapters(model_dir) as (folder, adapters):

        def load(own: Any, source: Any, *arguments: Any, **keywords: Any) -> Any:
            part = Path(source, keywords.get("subfolder") or "")
            adapter, from_source = adapters.pop(part, None), partial(own, source, *arguments)
            # transformers would warn that the weights which the adapter supplies are missing.
            with _no_warnings() if adapter else nullcontext():
                network, report = _load_network(from_source, part, is_probed, keywords)
            is_supplied = adapter.supplies if adapter else lambda _: False
            check_weights(network, report, model_dir, is_supplied, unused)
            if adapter:
                adapter.apply_to(network)
            return network

        with _replacing_from_pretrained(load):
            yield folder
        if adapters:
            raise SetupError(
                f"{type(handler).__name__} loaded no network that the adapter in {model_dir} "
                "belongs to. Merge the adapter with peft's merge_and_unload, and serve the result."
            )


@contextmanager
def _no_warnings() -> Iterator[None]:
    from transformers import logging

    level = logging.get_verbosity()
    logging.set_verbosity_error()
    try:
        yield
    finally:
        logging.set_verbosity(level)


def _check_no_code(model_dir: Path) -> None:
    """Refuse custom_generate/generate.py: transformers 4 runs it even when untrusted."""
    # Some models keep parts in subfolders. The * pattern finds linked folders, which ** skips.
    for folders in ("**", "*"):
        for file in model_dir.glob(f"{folders}/custom_generate/generate.py"):
            raise SetupError(
                f"Loading this model could run {file}. Remove that file or, if you trust it, "
                "set trust_remote_code under handler: to true."
            )


@contextmanager
def _replacing_from_pretrained(load: Callable[..., Any]) -> Iterator[None]:
    """Send this thread's calls of `from_pretrained` to `load`, with the original as an argument.

    Pipelines, sentence-transformers and SimpleTransformers have no API that reports missing
    weights, and loading a second copy to find them would double the memory.
    """
    from transformers import PreTrainedModel

    thread = threading.get_ident()

    def patched(cls: Any, pretrained_model_name_or_path: Any, *others: Any, **keywords: Any) -> Any:
        own, source = partial(original.__func__, cls), pretrained_model_name_or_path
        # With no source, the caller supplies the weights itself, as for a quantised model.
        if source is None or keywords.get("output_loading_info") or threading.get_ident() != thread:
            return own(source, *others, **keywords)
        return load(own, source, *others, **keywords)

    base: Any = PreTrainedModel
    with _patch_lock:
        original = vars(base)["from_pretrained"]
        base.from_pretrained = classmethod(patched)
        try:
            yield
        finally:
            base.from_pretrained = original


def _load_network(
    from_pretrained: Any, folder: Path, is_probed: bool, keywords: dict[str, Any]
) -> tuple[Any, dict[str, Any]]:
    """Load a network in the configured precision onto its device, with a report on its weights."""
    from surehand.core.acceleration.precision import half_dtype, needs_float32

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
    # This gets mismatched weights into the report. Packed, quantised weights have other shapes.
    keywords["ignore_mismatched_sizes"] = not _is_saved_quantised(folder)
    keywords["output_loading_info"] = True
    network, report = from_pretrained(**keywords)
    if keywords["dtype"] == "auto" and needs_float32(network):
        del network  # Loading again, unlike `.float()`, also gives exact computed buffers.
        network, report = from_pretrained(**{**keywords, "dtype": "float32"})
    # transformers 4 records even a map with one device, and its pipelines then refuse any device.
    vars(network).pop("hf_device_map", None)
    if device != "cpu" and not is_direct:
        network.to(device)
    return network, report


def first_device(model_dir: Path, is_probed: bool) -> str:
    """Return the device to load onto, which is the worker's unless a probe must run first.

    `is_probed` says that the handler compares half precision with float32. The reference answers
    come from the CPU, so that a GPU never has to hold the float32 weights.
    """
    return "cpu" if _converts_later(model_dir, is_probed) else current_plan().device


def _converts_later(model_dir: Path, is_probed: bool) -> bool:
    from surehand.core.acceleration.precision import half_dtype

    return is_probed and half_dtype() is not None and not _is_saved_quantised(model_dir)


def _is_saved_quantised(model_dir: Path) -> bool:
    return bool(read_object(model_dir / "config.json").get("quantization_config"))


def check_tokenizer(tokenizer: Any, model_dir: Path) -> None:
    """Refuse a partial tokenizer, or the empty one that transformers 5 makes of no files."""
    # T5's empty tokenizer has one ordinary token, the word boundary.
    if len(tokenizer) <= len(tokenizer.all_special_tokens) + 1:
        raise SetupError(f"{model_dir} has no tokenizer. Add it with tokenizer.save_pretrained.")
    # A truncated vocab.txt loads without an error. Some whole ones are also shorter than the
    # model's vocabulary, but save_pretrained ends those with a line break.
    words, rows = model_dir / "vocab.txt", read_object(model_dir / "config.json").get("vocab_size")
    is_short = isinstance(rows, int) and len(tokenizer) < 0.9 * rows
    if is_short and words.is_file() and not words.read_bytes().endswith(b"\n"):
        raise SetupError(
            f"{words} seems to be cut short: it has {len(tokenizer):,} of the model's {rows:,} "
            "tokens. Copy it again or, if it is whole, end it with a line break."
        )
