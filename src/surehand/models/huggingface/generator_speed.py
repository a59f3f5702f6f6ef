"""Applies `runtime` and `precision` to a loaded generator or Whisper."""

from __future__ import annotations

from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

from surehand.core.acceleration.packed_linear import pack_linear_layers
from surehand.core.acceleration.plan import after_load, current_plan
from surehand.core.errors import SetupError
from surehand.core.logs import logger

_ONNX_COPY = "_Decoder__onnx_copy"
_HOOKS_BESIDES_PREDICT = ("preprocess", "cost", "postprocess")
_converted: WeakKeyDictionary[Any, Any] = WeakKeyDictionary()


def converted_from(network: Any) -> Any:
    """Return the network's copy in CTranslate2, or None."""
    return _converted.get(network)


def onnx_copy_of(handler: Any, network: Any) -> Any:
    """Return the network's copy in ONNX Runtime, or None."""
    copy = vars(handler).get(_ONNX_COPY)
    if copy and copy.passes.model is not network:
        logger.warning("Decoding in torch, because load replaced the model that it was given.")
        copy = vars(handler)[_ONNX_COPY] = None
    return copy


def speed_up_generator(handler: Any, network: Any) -> None:
    from surehand.core.acceleration.decoders import pack_decoder, text_probe
    from surehand.core.acceleration.precision import apply_precision

    plan = current_plan()
    if plan.settings.runtime in ("onnx", "ctranslate2") and has_own_predict(handler):
        raise SetupError(
            f"{type(handler).__name__} cannot use {plan}, because its own predict runs the torch "
            "model. Set runtime to eager."
        )
    apply_precision(network)
    probe = partial(text_probe, network, handler.tokenizer)
    # A copy of the weights would miss changes that a subclass's own hooks may make to the network.
    may_change = has_own_predict(handler) or any(map(handler._overrides, _HOOKS_BESIDES_PREDICT))

    def finish() -> None:
        copy, is_int8 = convert(network, handler.tokenizer, probe, may_change)
        vars(handler)[_ONNX_COPY] = copy
        if is_int8 or plan.device != "cpu":
            return
        # With an ONNX copy torch seldom runs, and `pack_linear_layers` packs only on first use.
        if copy or may_change or plan.modules or not pack_decoder(network, probe):
            pack_linear_layers(network)

    after_load(finish)


def has_own_predict(handler: Any) -> bool:
    return any(map(handler._overrides, ("predict", "_answer", "_generate", "_pad")))


def convert(network: Any, tokenizer: Any, probe: Any, may_change: bool = False) -> tuple[Any, bool]:
    """Apply `runtime` and int8. Return any ONNX copy, and whether torch now runs in int8."""
    from surehand.core.acceleration.decoders import quantise_decoder
    from surehand.models.huggingface.decoding.onnx.choice import copy_to_onnx

    plan = current_plan()
    if plan.modules:  # A subclass has called `accelerate`, so the settings are for its modules.
        return None, False
    plan.generates = True
    copy = copy_to_onnx(network, tokenizer, may_change)
    runtime, fallbacks = plan.settings.runtime, len(plan.fallbacks)
    if runtime == "onnx" and copy is None:
        return None, False
    if runtime == "ctranslate2":
        from surehand.core.acceleration.ctranslate import to_ctranslate2

        converted = to_ctranslate2(network, tokenizer, probe())
        if converted is None:
            return None, False
        _converted[network] = converted
    # Without int8 in torch, as on ARM, the other runtime still has it.
    is_optional = runtime in ("onnx", "ctranslate2")
    is_int8 = plan.settings.precision == "int8" and quantise_decoder(network, probe(), is_optional)
    # If torch's int8 is too far from float32, so is the copy's.
    return (copy if len(plan.fallbacks) == fallbacks else None), is_int8
