"""Applies `runtime` and `precision` to a loaded generator or Whisper."""

from __future__ import annotations

from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

from surehand.core.acceleration.packed_linear import pack_linear_layers
from surehand.core.acceleration.plan import after_load, current_plan
from surehand.core.errors import SetupError, summarize
from surehand.core.logs import logger
from surehand.models.huggingface.decoding.decoder import CannotStep

_ONNX_PASSES = "_Decoder__onnx_passes"
_converted: WeakKeyDictionary[Any, Any] = WeakKeyDictionary()


def converted_from(network: Any) -> Any:
    """Return the network's copy in CTranslate2, or None."""
    return _converted.get(network)


def onnx_passes_of(handler: Any, network: Any) -> Any:
    """Return the network's passes in ONNX Runtime and a token's bytes in their cache, or None."""
    tried = vars(handler).get(_ONNX_PASSES)
    return tried if tried and tried[0].model is network else None


def speed_up_generator(handler: Any, network: Any) -> None:
    from surehand.core.acceleration.decoders import pack_decoder, text_probe
    from surehand.core.acceleration.precision import apply_precision

    plan = current_plan()
    apply_precision(network)
    probe = partial(text_probe, network, handler.tokenizer)
    # Packed weights would miss the changes that a subclass's own hooks may make to the network.
    is_subclassed = any(map(handler._overrides, ("preprocess", "predict")))

    def finish() -> None:
        is_in_onnx = decode_in_onnx(handler, network, may_choose=not is_subclassed)
        if convert(network, handler.tokenizer, probe, is_in_onnx) or plan.device != "cpu":
            return
        # Beside ONNX Runtime, torch seldom runs. The last of these packs a layer at its first use.
        if is_in_onnx or is_subclassed or plan.modules or not pack_decoder(network, probe):
            pack_linear_layers(network)

    if plan.settings.runtime in ("onnx", "ctranslate2") and handler._overrides("predict"):
        raise SetupError(
            f"{type(handler).__name__} cannot use {plan}, because its own predict runs the torch "
            "model. Set runtime to eager."
        )
    after_load(finish)


def decode_in_onnx(handler: Any, network: Any, may_choose: bool) -> bool:
    """Apply `runtime: onnx`, or choose it when no runtime is set. Return whether it is used."""
    from surehand.models.huggingface.decoding.onnx import choice

    plan = current_plan()
    is_asked = plan.settings.runtime == "onnx"
    is_chosen = may_choose and not plan.is_runtime_set and choice.is_worth_it(network)
    if plan.modules or not (is_asked or is_chosen):
        return False
    try:
        vars(handler)[_ONNX_PASSES] = choice.tried_passes(network, handler.tokenizer)
    except Exception as error:
        problem = str(error) if isinstance(error, CannotStep) else summarize(error)
        if is_asked:
            plan.fall_back(problem)
        else:
            logger.info("Decoding in torch, not in ONNX Runtime: %s.", problem)
        return False
    logger.info("Decoding in ONNX Runtime. With runtime eager, torch decodes instead.")
    return True


def convert(network: Any, tokenizer: Any, probe: Any, is_in_onnx: bool = False) -> bool:
    """Apply `runtime: ctranslate2` and `precision: int8`. Return whether torch now runs in int8."""
    from surehand.core.acceleration.decoders import quantise_decoder
    from surehand.models.huggingface.decoding.onnx.choice import why_no_graph

    plan = current_plan()
    if plan.modules:  # A subclass has called `accelerate`, so the settings are for its modules.
        return False
    plan.generates, settings = True, plan.settings
    plan.why_no_onnx = why_no_graph(network)
    if settings.runtime == "ctranslate2":
        from surehand.core.acceleration.ctranslate import to_ctranslate2

        converted = to_ctranslate2(network, tokenizer, probe())
        if converted is None:
            return False
        _converted[network] = converted
    if settings.precision != "int8" or (settings.runtime == "onnx" and not is_in_onnx):
        return False
    # Without int8 in torch, as on ARM, the other runtime still has it.
    return quantise_decoder(network, probe(), is_optional=is_in_onnx or network in _converted)
