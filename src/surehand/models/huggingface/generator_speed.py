"""Applies `runtime` and `precision` to a loaded generator or Whisper."""

from __future__ import annotations

from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

from surehand.core.acceleration.packed_linear import pack_linear_layers
from surehand.core.acceleration.plan import after_load, current_plan
from surehand.core.errors import SetupError

_converted: WeakKeyDictionary[Any, Any] = WeakKeyDictionary()


def converted_from(network: Any) -> Any:
    """Return the network's copy in CTranslate2, or None."""
    return _converted.get(network)


def speed_up_generator(handler: Any, network: Any) -> None:
    from surehand.core.acceleration.decoders import pack_decoder, text_probe
    from surehand.core.acceleration.precision import apply_precision

    plan = current_plan()
    apply_precision(network)
    probe = partial(text_probe, network, handler.tokenizer)
    # Packed weights would miss the changes that a subclass's own hooks may make to the network.
    is_subclassed = any(map(handler._overrides, ("preprocess", "predict")))

    def finish() -> None:
        if convert(network, handler.tokenizer, probe) or plan.device != "cpu":
            return
        if is_subclassed or plan.modules or not pack_decoder(network, probe):
            pack_linear_layers(network)

    if plan.settings.runtime == "ctranslate2" and handler._overrides("predict"):
        raise SetupError(
            f"{type(handler).__name__} cannot use {plan}, because its own predict runs the torch "
            "model. Set runtime to eager."
        )
    after_load(finish)


def convert(network: Any, tokenizer: Any, probe: Any) -> bool:
    """Apply `runtime: ctranslate2` and `precision: int8`. Return whether torch now runs in int8."""
    from surehand.core.acceleration.decoders import quantise_decoder

    plan = current_plan()
    if plan.modules:  # A subclass has called `accelerate`, so the settings are for its modules.
        return False
    plan.generates, settings = True, plan.settings
    if settings.runtime == "ctranslate2":
        from surehand.core.acceleration.ctranslate import to_ctranslate2

        converted = to_ctranslate2(network, tokenizer, probe())
        if converted is None:
            return False
        _converted[network] = converted
    if settings.precision != "int8":
        return False
    # Without int8 in torch, as on ARM, a converted model still has it in CTranslate2.
    return quantise_decoder(network, probe(), is_optional=network in _converted)
