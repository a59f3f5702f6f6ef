"""Chooses the backend that decodes a loaded generator's sequences."""

from __future__ import annotations

from typing import Any, Callable

from surehand.core.acceleration.changes import Snapshot
from surehand.core.acceleration.plan import current_plan
from surehand.core.devices.resources import private_memory, usable_memory
from surehand.core.errors import summarize
from surehand.core.logs import logger
from surehand.core.settings import Settings
from surehand.models.huggingface.decoding.decoder import Decoder
from surehand.models.huggingface.generator_speed import converted_from, onnx_copy_of

_SETTINGS = "_Decoder__settings"
_IF_CHANGED = "It now runs in torch, in chunks. Set runtime to eager to keep continuous batching."
_MEMORY_SHARE = 0.5  # This is the cache's share of the memory that the weights leave.
_OVERHEAD = 3  # Batches have padding and spare columns, and are copied when they grow.


def remember_settings(handler: Any) -> None:
    """Call this in `load`, since the backend is chosen when its settings are no longer current."""
    vars(handler)[_SETTINGS] = current_plan().settings


def has_own_budget(handler: Any) -> bool:
    """Whether the user set `max_batch_cost`, which then replaces the cache's memory budget."""
    return bool(
        _settings_of(handler).max_batch_cost
        or handler._overrides("max_batch_cost")
        or handler.max_batch_cost not in (handler._cpu_budget, handler._gpu_budget)
    )


def _settings_of(handler: Any) -> Settings:
    return vars(handler).get(_SETTINGS) or Settings()


def decoder_for(handler: Any) -> Decoder:
    """Return the backend for a handler whose `load` has ended."""
    batches = batch_decoder_for(handler, lambda: handler.model)
    converted = converted_from(handler.model)
    if converted is None:
        return batches
    from surehand.models.huggingface.decoding.ctranslate_decoder import CTranslate2Decoder

    decoder = CTranslate2Decoder(converted, handler.model, batches)
    if not decoder.takes_default_requests():
        logger.warning(
            "Requests with no parameters run in torch, because CTranslate2 cannot do all that this "
            "model's way of generating needs."
        )
    return decoder


def batch_decoder_for(handler: Any, network: Callable[[], Any]) -> Decoder:
    """Return a decoder for the network, which takes nothing if it would differ from `generate`."""
    settings, snapshot = _settings_of(handler), None
    try:
        from surehand.models.huggingface.decoding.batch_decoder import BatchDecoder
        from surehand.models.huggingface.decoding.torch_passes import TorchPasses
        from surehand.models.huggingface.decoding.trial import check_config, run_trial

        if copy := onnx_copy_of(handler, network()):
            passes, size = copy.passes, copy.bytes_per_token
            snapshot = Snapshot(passes.model, _IF_CHANGED)
        else:
            check_config(network())
            passes = TorchPasses(network())
            size = run_trial(passes, handler.tokenizer, settings.precision == "int8")
        memory = _spare_memory(passes.model, settings.workers or 1)
    except Exception as error:
        logger.info("This model runs without continuous batching: %s.", summarize(error))
        return Decoder()

    def is_current() -> bool:
        return network() is passes.model and not (snapshot and snapshot.has_changed())

    return BatchDecoder(passes, max(1, int(_MEMORY_SHARE * memory / _OVERHEAD / size)), is_current)


def _spare_memory(model: Any, workers: int) -> int:
    import torch

    if model.device.type == "cuda":
        return int(torch.cuda.mem_get_info(model.device)[0] // workers)
    # Weights may be mapped from their file. Their packed or converted copies never are.
    return usable_memory() // workers - max(int(model.get_memory_footprint()), private_memory())
