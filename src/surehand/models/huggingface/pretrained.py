"""Loading what `save_pretrained` wrote, and refusing what would load but answer nonsense."""

from __future__ import annotations

from pathlib import Path
from typing import Any, ClassVar

from surehand.core.errors import SetupError
from surehand.models.base import ReadyMade, require
from surehand.models.huggingface.missing_weights import refuse_missing

_GPU_BATCH_SIZE = 256


class Pretrained(ReadyMade):
    _option_types: ClassVar[dict[str, type]] = {"trust_remote_code": bool}
    # On a CPU, small chunks stay in cache and pad little. A GPU needs large ones to be busy.
    _cpu_budget = 512
    _gpu_budget = 16_384

    def _start_loading(self, model_dir: Path, device: str) -> Any:
        """Returns the transformers module."""
        self._check_options()
        self._check_no_code(model_dir)
        self._suit_chunks_to(device)
        return require("transformers", extra="transformers")

    def _check_no_code(self, model_dir: Path) -> None:
        """transformers 4 runs this file of a local folder whatever trust_remote_code says."""
        if self._source["trust_remote_code"]:
            return
        # Some models keep parts in subfolders, and ** skips those that are links.
        for folders in ("**", "*"):
            for file in model_dir.glob(f"{folders}/custom_generate/generate.py"):
                raise SetupError(
                    f"Loading this model could run {file}. Remove that file or, if you trust it, "
                    "set trust_remote_code under handler: to true."
                )

    def _suit_chunks_to(self, device: str) -> None:
        """Only where a subclass has not chosen for itself."""
        if self.max_batch_cost is None:
            self.max_batch_cost = self._cpu_budget if device == "cpu" else self._gpu_budget
        if device != "cpu" and not self._overrides("max_batch_size"):
            self.max_batch_size = _GPU_BATCH_SIZE

    @property
    def _source(self) -> dict[str, Any]:
        # Left unset, trust_remote_code makes transformers ask on the terminal.
        trusted = self.options.get("trust_remote_code", False)
        return {"local_files_only": True, "trust_remote_code": trusted}


def load_weights(auto_class: Any, model_dir: Path, **source: Any) -> Any:
    """The model, unless transformers filled a part of it with random numbers."""
    model, loading = auto_class.from_pretrained(model_dir, output_loading_info=True, **source)
    refuse_missing(loading["missing_keys"], model, model_dir)
    return model


def check_tokenizer(tokenizer: Any, model_dir: Path) -> None:
    """Where its files are missing, transformers 5 makes one that knows no words."""
    if len(tokenizer) <= len(tokenizer.all_special_tokens) + 1:  # T5's also has a word boundary.
        raise SetupError(f"{model_dir} has no tokenizer. Add it with tokenizer.save_pretrained.")
