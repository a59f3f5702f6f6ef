"""Refuses a network that does not hold exactly the weights that its folder was saved with.

transformers fills a missing weight with random numbers, and skips one that it has no place for.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any

from surehand.core.errors import SetupError, counted
from surehand.core.logs import logger

# Published models often lack these, which no answer depends on. The last is a layer of DPT's that
# is never called.
_NEVER_USED = (
    *("masked_spec_embed", "mask_token", "num_batches_tracked", "position_ids"),
    "fusion_stage.layers.0.residual_layer1",
)


def check_weights(
    network: Any,
    report: Mapping[str, Any],
    model_dir: Path,
    is_supplied: Callable[[str], bool],
    unused: Collection[str],
) -> None:
    """Refuse the network if `from_pretrained`'s report shows a fault in its weights.

    A weight is exempt if an adapter supplies it, or if a part of its name is in `unused`.
    """
    from surehand.core.acceleration.precision import is_quantised

    def matters(name: str) -> bool:
        is_unused = any(f".{part}." in f".{name}." for part in (*_NEVER_USED, *unused))
        return not (is_unused or is_supplied(name))

    # transformers 4 reports a name, and transformers 5 a name with two shapes.
    mismatched = [each if isinstance(each, str) else each[0] for each in report["mismatched_keys"]]
    if names := list(filter(matters, mismatched)):
        raise SetupError(
            f"In {model_dir}, {_some(names)} has another shape than config.json gives it, so the "
            "answers would be random. Use the config.json that was saved with these weights."
        )
    if names := _without_unused_poolers(network, list(filter(matters, report["missing_keys"]))):
        others = sorted(report["unexpected_keys"])
        renamed = [other for other in others if other.endswith(f".{min(names)}")]
        cure = (
            f"They were saved under names such as {renamed[0]}. Save the model itself, not a "
            "compiled or wrapped one."
            if renamed
            else f"Use a whole model that was trained as {type(network).__name__} or, if it never "
            "uses them, list them in the option unused_weights."
        )
        raise SetupError(
            f"{model_dir} has no weights for {_some(names)}, so the answers would be random. {cure}"
        )
    if is_quantised(network):  # Its layers hold packed weights and scales of their own.
        return
    if names := list(filter(matters, _skipped_in_linear_layers(network, report))):
        raise SetupError(
            f"{model_dir} holds {_some(names)}, which {type(network).__name__} would ignore, so "
            "the answers would be wrong. It comes from a quantiser or an adapter that config.json "
            "does not name. Save the model again with save_pretrained."
        )
    _warn_of_zeros(network)


def _warn_of_zeros(network: Any) -> None:
    """Warn of layers that are all zero, as an interrupted copy of a file can leave them.

    This is not an error, because some models have such layers by design.
    """
    from torch.nn import Linear

    layers = (each for each in network.named_modules() if type(each[1]) is Linear)
    weights = ((name, layer.weight) for name, layer in layers if not layer.weight.is_meta)
    if names := [name for name, weight in weights if not (weight[-1:].any() or weight.any())]:
        message = "The weights of %s are all zero. Check that their file was copied whole."
        logger.warning(message, _some(names))


def _some(names: list[str]) -> str:
    return min(names) + (f" (and {counted(len(names) - 1, 'other')})" if len(names) > 1 else "")


def _without_unused_poolers(network: Any, missing: list[str]) -> list[str]:
    """Remove each BERT-style pooler that has no weights, so that nothing can read it by mistake."""
    kind = type(network).__name__
    if not missing or kind.endswith("ForSequenceClassification"):  # Its head reads the pooler.
        return missing
    for name, module in network.named_modules():
        prefix = f"{name}.pooler." if name else "pooler."
        others = [key for key in missing if not key.startswith(prefix)]
        if others == missing:
            continue
        is_optional = "add_pooling_layer" in inspect.signature(type(module)).parameters
        # SimpleTransformers takes its vectors from a tuple, in which the pooler keeps a place.
        if is_optional and not kind.endswith("ForTextRepresentation"):
            module.pooler = None
        if is_optional or network.base_model is module is network:  # Then no head reads it.
            missing = others
    return missing


def _skipped_in_linear_layers(network: Any, report: Mapping[str, Any]) -> list[str]:
    """Name the unused weights of layers that are in use, such as a quantiser's scales.

    Other unused weights are normal: they belong to a head for another task.
    """
    from torch.nn import Linear

    layers = {name for name, module in network.named_modules() if isinstance(module, Linear)}
    return [
        name
        for name in report["unexpected_keys"]
        if not name.endswith(".bias")
        and any(name[:end] in layers for end, character in enumerate(name) if character == ".")
    ]
