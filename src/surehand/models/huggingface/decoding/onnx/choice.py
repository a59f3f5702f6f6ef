"""Decides whether a network can be decoded in ONNX Runtime, and whether that would be faster.

The graphs copy the arithmetic of transformers' classes, so any change to a network rules them out.
"""

from __future__ import annotations

from importlib.util import find_spec
from typing import Any

import torch

from surehand.core.acceleration.backends import unsupported_reason
from surehand.core.acceleration.plan import current_plan
from surehand.core.acceleration.precision import fits_in_memory
from surehand.core.settings import Settings
from surehand.models.huggingface.decoding.decoder import CannotStep

_LLAMAS = ("LlamaForCausalLM", "MistralForCausalLM", "Qwen2ForCausalLM", "Qwen3ForCausalLM")
_T5S = ("T5ForConditionalGeneration", "MT5ForConditionalGeneration")
_OWN_MODULES = ("torch.nn.modules.", "transformers.models.", "transformers.activations")
_MAX_FLOAT32_WEIGHTS = 400_000_000
"""In a larger network, a step's time goes to reading the weights and not to Python."""


def why_no_graph(network: Any) -> str | None:
    name, config = type(network).__name__, network.config
    if name not in (*_LLAMAS, *_T5S):
        return f"surehand has no ONNX graph for {name}"
    if not all(map(_is_unchanged, network.modules())):
        return "the model has hooks, adapters or layers that are not transformers' own"
    if config._attn_implementation not in ("eager", "sdpa"):
        return f"its attention is {config._attn_implementation}"
    if getattr(config, "sliding_window", None):
        return "it attends within a sliding window"
    activation = config.dense_act_fn if name in _T5S else config.hidden_act
    if activation not in ("relu", "gelu", "gelu_new", "silu"):
        return f"its activation is {activation}"
    size = config.d_kv if name in _T5S else network.model.layers[0].self_attn.head_dim
    if size % (8 if name in _T5S else 16):
        return f"ONNX Runtime has no attention for heads of size {size}"
    return None


def _is_unchanged(module: Any) -> bool:
    has_hooks = module._forward_hooks or module._forward_pre_hooks or "forward" in vars(module)
    return type(module).__module__.startswith(_OWN_MODULES) and not (has_hooks or module.training)


def is_worth_it(network: Any) -> bool:
    """Whether to try ONNX Runtime when no runtime is set."""
    plan = current_plan()
    if plan.device != "cpu" or (network.generation_config.num_beams or 1) > 1:
        return False
    is_small = network.num_parameters() <= _MAX_FLOAT32_WEIGHTS
    # While a graph is built, the weights are in torch, in ONNX Runtime, and in its packed form.
    return (is_small or plan.settings.precision == "int8") and fits_in_memory(network, 12)


def tried_passes(network: Any, tokenizer: Any) -> tuple[Any, int]:
    """Return passes that agree with `generate`, and a token's bytes in their cache. Or raise."""
    from surehand.models.huggingface.decoding.trial import bytes_per_token

    plan = current_plan()
    if problem := why_no_graph(network) or _why_not_here(network, plan.device):
        raise CannotStep(problem)
    from surehand.models.huggingface.decoding.onnx.llama import LlamaPasses
    from surehand.models.huggingface.decoding.onnx.t5 import T5Passes

    is_int8 = plan.settings.precision == "int8"
    passes = (T5Passes if network.config.is_encoder_decoder else LlamaPasses)(network, is_int8)
    return passes, bytes_per_token(passes, tokenizer, is_int8)


def _why_not_here(network: Any, device: str) -> str | None:
    if problem := unsupported_reason(Settings(runtime="onnx"), device):
        return problem
    if not find_spec("onnx"):
        return 'onnx is not installed (it is in surehand\'s "onnx" extra)'
    if any(each.dtype != torch.float32 for each in network.parameters()):
        return "its weights are not in float32"
    return None
