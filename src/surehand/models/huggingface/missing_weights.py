"""Finding the weights that a folder lacked, where another library does the loading."""

from __future__ import annotations

import threading
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from surehand.core.errors import SetupError

_watching = threading.RLock()


def refuse_missing(keys: Collection[str], model: Any, model_dir: Path) -> None:
    if keys:
        raise SetupError(
            f"{model_dir} has no weights for {min(keys)}, so the answers would "
            f"be random. Use a model that was trained as {type(model).__name__}."
        )


@contextmanager
def refusing_random_heads(model_dir: Path) -> Iterator[dict[Any, list[str]]]:
    """Checks each model that is loaded inside, and gives all the keys that each lacked.

    Pipelines and wrappers never say which those were, and loading again would double the memory.
    """
    from transformers import PreTrainedModel

    missing: dict[Any, list[str]] = {}
    thread = threading.get_ident()

    def load(cls: Any, pretrained_model_name_or_path: Any, *arguments: Any, **keywords: Any) -> Any:
        source, wants_info = pretrained_model_name_or_path, keywords.get("output_loading_info")
        # With no source, the caller brings the weights, as for a quantised model.
        if source is None or wants_info or threading.get_ident() != thread:
            return original.__func__(cls, source, *arguments, **keywords)
        keywords["output_loading_info"] = True
        model, info = original.__func__(cls, source, *arguments, **keywords)
        missing[model] = list(info["missing_keys"])
        return model

    base: Any = PreTrainedModel
    with _watching:
        original = vars(base)["from_pretrained"]
        base.from_pretrained = classmethod(load)
        try:
            yield missing
        finally:
            base.from_pretrained = original
    for model, keys in missing.items():
        refuse_missing(_head_weights(model).intersection(keys), model, model_dir)


def _head_weights(model: Any) -> set[str]:
    """Only the head's: published models often lack a part of the body that inference never uses."""
    names = {name for name, _ in model.named_parameters()}
    if model.base_model is model:  # As in T5, whose body is not a module of its own.
        return {name for name in names if name.startswith(("lm_head.", "classifier."))}
    # DPT's neck has a layer that it never calls, and that its checkpoints lack.
    return {name for name in names if not name.startswith((f"{model.base_model_prefix}.", "neck."))}
