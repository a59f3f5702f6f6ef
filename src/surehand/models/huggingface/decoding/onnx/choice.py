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


def copy_to_onnx(network: Any, tokenizer: Any, may_change: bool) -> OnnxCopy | None:
    """Apply `runtime: onnx`, or choose it when no runtime is set and nothing `may_change` it."""
    plan = current_plan()
    plan.why_no_onnx = _why_no_graph(network)
    is_asked = plan.settings.runtime == "onnx"
    if not is_asked and (plan.is_runtime_set or plan.device != "cpu"):
        return None
    try:
        if problem := plan.why_no_onnx or _why_not_here(network, plan.device):
            raise CannotStep(problem)
        if not is_asked and (problem := _why_not_by_default(network, may_change)):
            raise CannotStep(f"{problem}. Set runtime to onnx to use it all the same")
        copy = _build(network, tokenizer)
    except Exception as error:
        problem = str(error) if isinstance(error, CannotStep) else summarize(error)
        if is_asked:
            plan.fall_back(problem)
        else:
            logger.info("Decoding in torch, not in ONNX Runtime: %s.", problem)
        return None
    plan.settings = replace(plan.settings, runtime="onnx")
    logger.info("Decoding in ONNX Runtime. Set runtime to eager to decode in torch.")
    if _has_beams(network):
        logger.warning("Requests with no parameters run in torch, because they use beams.")
    return copy


def _why_no_graph(network: Any) -> str | None:
    name, config = type(network).__name__, network.config
    if name not in (*_LLAMAS, *_T5S):
        return f"surehand has no ONNX graph for {name}, only for the Llama and T5 families"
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


def _why_not_by_default(network: Any, may_change: bool) -> str | None:
    is_int8 = current_plan().settings.precision == "int8"
    if may_change:
        return "the handler's own hooks could change the model"
    if _has_beams(network):
        return "the generation config asks for beams"
    if network.num_parameters() > _MAX_FLOAT32_WEIGHTS and not is_int8:
        return "a model of this size may be faster in torch"
    # While a graph is built, the weights are in torch, in ONNX Runtime, and in its packed form.
    if not fits_in_memory(network, bytes_per_weight=12):
        return "a copy of the weights would take too much memory"
    return None


def _build(network: Any, tokenizer: Any) -> OnnxCopy:
    """Return passes that agree with `generate`, or raise."""
    from surehand.models.huggingface.decoding.trial import check_config, run_trial

    check_config(network)
    from surehand.models.huggingface.decoding.onnx.llama import LlamaPasses
    from surehand.models.huggingface.decoding.onnx.t5 import T5Passes

    is_int8 = current_plan().settings.precision == "int8"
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
