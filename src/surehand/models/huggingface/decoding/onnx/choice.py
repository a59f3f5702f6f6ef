"""Copies a network to ONNX Runtime, if `runtime` asks for that or is not set and it is faster.

The graphs repeat the arithmetic of transformers' classes, so they fit only the stock layers.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from importlib.util import find_spec
from typing import Any

import torch

from surehand.core.acceleration.backends import unsupported_reason
from surehand.core.acceleration.plan import current_plan
from surehand.core.acceleration.precision import fits_in_memory
from surehand.core.errors import summarize
from surehand.core.logs import logger
from surehand.core.settings import Settings
from surehand.models.huggingface.decoding.decoder import CannotStep
from surehand.models.huggingface.decoding.passes import Passes

_LLAMAS = ("LlamaForCausalLM", "MistralForCausalLM", "Qwen2ForCausalLM", "Qwen3ForCausalLM")
_T5S = ("T5ForConditionalGeneration", "MT5ForConditionalGeneration")
_STOCK_MODULES = ("torch.nn.modules.", "transformers.models.", "transformers.activations")
_MAX_FLOAT32_WEIGHTS = 400_000_000
"""In a larger network, a step's time goes to reading the weights and not to Python."""


@dataclass
class OnnxCopy:
    passes: Passes
    bytes_per_token: int

    def __reduce__(self) -> tuple[Any, ...]:
        """A session cannot be copied, so a copy of the handler has None here, and uses torch."""
        return type(None), ()


def copy_to_onnx(network: Any, tokenizer: Any, may_choose: bool) -> OnnxCopy | None:
    """Apply `runtime: onnx`. With `may_choose`, also choose it when no runtime is set."""
    plan = current_plan()
    is_asked = plan.settings.runtime == "onnx"
    if not (is_asked or (may_choose and not plan.is_runtime_set and _is_worth_it(network))):
        return None
    try:
        copy = _build(network, tokenizer)
    except Exception as error:
        problem = str(error) if isinstance(error, CannotStep) else summarize(error)
        if is_asked:
            plan.fall_back(problem)
        else:
            logger.info("Decoding in torch, not in ONNX Runtime: %s.", problem)
        return None
    plan.settings = replace(plan.settings, runtime="onnx")
    logger.info("Decoding in ONNX Runtime. With runtime eager, torch decodes instead.")
    if _has_beams(network):
        logger.warning("Requests with no parameters run in torch, because they use beams.")
    return copy


def why_no_graph(network: Any) -> str | None:
    name, config = type(network).__name__, network.config
    if name not in (*_LLAMAS, *_T5S):
        return f"surehand has no ONNX graph for {name}"
    if not all(map(_is_stock, network.modules())):
        return "the model has hooks, adapters or layers that are not transformers' own"
    if config._attn_implementation not in ("eager", "sdpa"):
        return f"its attention is {config._attn_implementation}"
    if getattr(config, "sliding_window", None):
        return "it attends within a sliding window"
    size = config.d_kv if name in _T5S else network.model.layers[0].self_attn.head_dim
    if size % (8 if name in _T5S else 16):
        return f"ONNX Runtime has no attention for heads of size {size}"
    return None


def _is_stock(module: Any) -> bool:
    has_hooks = module._forward_hooks or module._forward_pre_hooks or "forward" in vars(module)
    return type(module).__module__.startswith(_STOCK_MODULES) and not (has_hooks or module.training)


def _has_beams(network: Any) -> bool:
    return (network.generation_config.num_beams or 1) > 1


def _is_worth_it(network: Any) -> bool:
    plan = current_plan()
    if plan.device != "cpu" or _has_beams(network):
        return False
    is_small = network.num_parameters() <= _MAX_FLOAT32_WEIGHTS
    # While a graph is built, the weights are in torch, in ONNX Runtime, and in its packed form.
    return (is_small or plan.settings.precision == "int8") and fits_in_memory(network, 12)


def _build(network: Any, tokenizer: Any) -> OnnxCopy:
    """Return passes that agree with `generate`, or raise."""
    from surehand.models.huggingface.decoding.trial import check_config, run_trial

    plan = current_plan()
    if problem := why_no_graph(network) or _why_not_here(network, plan.device):
        raise CannotStep(problem)
    check_config(network)
    from surehand.models.huggingface.decoding.onnx.llama import LlamaPasses
    from surehand.models.huggingface.decoding.onnx.t5 import T5Passes

    is_int8 = plan.settings.precision == "int8"
    passes = (T5Passes if network.config.is_encoder_decoder else LlamaPasses)(network, is_int8)
    return OnnxCopy(passes, run_trial(passes, tokenizer, is_int8))


def _why_not_here(network: Any, device: str) -> str | None:
    if problem := unsupported_reason(Settings(runtime="onnx"), device):
        return problem
    if not find_spec("onnx"):
        return 'onnx is not installed (it is in surehand\'s "onnx" extra)'
    if any(each.dtype != torch.float32 for each in network.parameters()):
        return "its weights are not in float32"
    return None
