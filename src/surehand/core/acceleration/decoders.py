"""Speeds up a generator's linear layers in place, for both the step loop and `generate`."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch

from surehand.core.acceleration.backends import unsupported_reason, weights_dtype
from surehand.core.acceleration.decoder_kernels import Kernel, float32_kernel, int8_kernel
from surehand.core.acceleration.int8 import MIN_WEIGHTS
from surehand.core.acceleration.packed_linear import (
    MIN_PACKED_WEIGHTS,
    is_faster,
    limit_kernel_caches,
    trim_heap,
)
from surehand.core.acceleration.plan import current_plan
from surehand.core.acceleration.precision import convert_if_close, fits_in_memory, is_quantised
from surehand.core.acceleration.references import describe_failure
from surehand.core.logs import logger
from surehand.core.settings import Settings

Inputs = dict[str, torch.Tensor]
"""The arguments of one forward pass, for a batch of one."""

_PROBE_TEXT = "The house is small, but the garden is large. Why do 3 of the children stay inside?"
_PROBE_TOKENS = 24
_TRIAL_ROWS = 8


def text_probe(network: Any, tokenizer: Any) -> Inputs:
    positions = getattr(network.config, "max_position_embeddings", None) or 2 * _PROBE_TOKENS
    tokens = tokenizer(_PROBE_TEXT, verbose=False)["input_ids"]
    tokens = tokens[: min(_PROBE_TOKENS, positions // 2)]
    config = network.generation_config
    starts = (config.decoder_start_token_id, config.bos_token_id, tokens[0])
    start = next(each for each in starts if isinstance(each, int))
    return text_inputs(network, tokens, [start, *tokens] if _has_encoder(network) else tokens)


def text_inputs(network: Any, prompt: list[int], sequence: list[int]) -> Inputs:
    """Return the inputs that score `sequence`, which is as `generate` returns it for `prompt`."""
    if _has_encoder(network):
        return {"input_ids": torch.tensor([prompt]), "decoder_input_ids": torch.tensor([sequence])}
    return {"input_ids": torch.tensor([sequence])}


def logits_of(network: Any, inputs: Inputs) -> torch.Tensor:
    """Return a row of float32 logits on the CPU for each token that the decoder is given."""
    placed = {name: each.to(network.device) for name, each in inputs.items()}
    with torch.no_grad():
        logits: torch.Tensor = network(**placed, use_cache=False, return_dict=True).logits[0]
    return logits.float().cpu()


def is_compiled(network: Any) -> bool:
    """Whether any part has been through `torch.compile`, which has no public way to tell."""
    return any(
        hasattr(vars(each).get("forward"), "_torchdynamo_orig_callable")
        or vars(each).get("_compiled_call_impl")
        for each in network.modules()
    )


def pack_decoder(network: Any, probe: Callable[[], Inputs]) -> bool:
    """Pack a float32 network's weights, if a trial on this CPU gives the same numbers faster."""
    if weights_dtype(network) != torch.float32 or is_quantised(network) or is_compiled(network):
        return False
    if not fits_in_memory(network, bytes_per_weight=12):  # They are kept joined, and also packed.
        return False
    limit_kernel_caches()
    try:
        groups = _layer_groups(network, probe(), MIN_PACKED_WEIGHTS)
        if not groups or not _packing_helps(max(groups, key=len)):
            return False
        _replace_forwards(groups, float32_kernel)
    except Exception as error:  # These operators are not in every build.
        logger.debug("The weights are not packed: %s.", describe_failure(error))
        return False
    logger.info("Packed the weights of %d linear layers.", sum(map(len, groups)))
    trim_heap()
    return True


def quantise_decoder(network: Any, probe: Inputs, is_optional: bool = False) -> bool:
    """Run the linear layers in int8 and free their float32 weights. Return whether that worked.

    On a machine or a model that cannot, that counts as a fall-back unless `is_optional`.
    """
    plan = current_plan()
    problem = unsupported_reason(Settings(precision="int8"), plan.device)
    groups = [] if problem or is_quantised(network) else _layer_groups(network, probe, MIN_WEIGHTS)
    if not groups:
        if not is_optional:
            plan.fall_back(problem or "the model has no float32 linear layer to quantise")
        return False
    layers = [layer for group in groups for layer in group]
    owners = Counter(id(each) for _, each in network.named_parameters(remove_duplicate=False))
    originals = {each: each.weight.data for each in layers if owners[id(each.weight)] == 1}

    def convert() -> None:
        _replace_forwards(groups, int8_kernel)
        # Models read a weight's shape and type. One that reads its values fails the check.
        for layer, weight in originals.items():
            layer.weight.data = torch.tensor(torch.nan).expand(weight.shape)
        if "input_ids" in probe:
            _check_cached_steps(network, probe["input_ids"])

    def undo() -> None:
        for layer in layers:
            vars(layer).pop("forward", None)
        for layer, weight in originals.items():
            layer.weight.data = weight

    is_converted = convert_if_close(convert, undo, lambda: [logits_of(network, probe)])
    originals.clear()
    trim_heap()
    return is_converted


def _has_encoder(network: Any) -> bool:
    return bool(network.config.is_encoder_decoder)


def _check_cached_steps(network: Any, ids: torch.Tensor) -> None:
    """Some models use other code once they have a cache."""
    output = network.generate(
        input_ids=ids,
        attention_mask=torch.ones_like(ids),
        do_sample=False,
        num_beams=1,
        num_return_sequences=1,
        pad_token_id=0,
        min_length=None,
        max_length=None,
        min_new_tokens=2,
        max_new_tokens=2,
        output_logits=True,
        return_dict_in_generate=True,
    )
    if output.logits[-1].isnan().any():
        raise ValueError("the model reads the weights of its linear layers itself")


def _layer_groups(network: Any, probe: Inputs, min_weights: int) -> list[list[Any]]:
    """Find the linear layers that a pass calls, and group the siblings that read one tensor.

    A group, such as the queries, keys and values, then takes a single product.
    """
    from transformers.pytorch_utils import Conv1D

    groups: dict[tuple[str, int], list[Any]] = {}
    inputs: dict[Any, Any] = {}  # This keeps each tensor alive, so that its id stays its own.

    def record(parent: str, layer: Any, given: Any) -> None:
        if given and layer not in inputs:
            inputs[layer] = given[0]
            groups.setdefault((parent, id(given[0])), []).append(layer)

    with ExitStack() as hooks:
        for name, layer in network.named_modules():
            is_plain = type(layer) in (torch.nn.Linear, Conv1D) and "forward" not in vars(layer)
            if is_plain and layer.weight.numel() >= min_weights:
                parent = name.rpartition(".")[0]
                hooks.enter_context(layer.register_forward_pre_hook(partial(record, parent)))
        logits_of(network, probe)
    return list(groups.values())


def _weight_of(layer: Any) -> torch.Tensor:
    weight: torch.Tensor = layer.weight.detach()
    return weight if isinstance(layer, torch.nn.Linear) else weight.T  # GPT-2's is transposed.


def _joined_weights(group: Sequence[Any]) -> torch.Tensor:
    weights = list(map(_weight_of, group))
    return torch.cat(weights) if len(weights) > 1 else weights[0].contiguous()


def _packing_helps(group: Sequence[Any]) -> bool:
    weight = _joined_weights(group)
    rows = torch.linspace(-1, 1, _TRIAL_ROWS * weight.shape[1]).reshape(_TRIAL_ROWS, -1)
    plain = partial(torch.nn.functional.linear, weight=weight)
    return is_faster(float32_kernel(weight), plain, rows)


def _replace_forwards(groups: list[list[Any]], kernel_of: Callable[[Any], Kernel]) -> None:
    for group in groups:
        product = _SharedProduct(group, kernel_of(_joined_weights(group)))
        for index, layer in enumerate(group):
            layer.forward = partial(product.part, index) if len(group) > 1 else product.whole


class _SharedProduct:
    """Computes a group's outputs when one layer is called, and keeps them for the others."""

    def __init__(self, group: Sequence[Any], kernel: Kernel) -> None:
        self._sizes = [len(_weight_of(layer)) for layer in group]
        self._input: torch.Tensor | None = None
        self._outputs: dict[int, torch.Tensor] = {}
        self.whole = kernel
        if any(layer.bias is not None for layer in group):
            parts = [
                torch.zeros(size) if layer.bias is None else layer.bias.detach()
                for layer, size in zip(group, self._sizes)
            ]
            bias = torch.cat(parts)
            self.whole = lambda rows: kernel(rows).add_(bias)

    def part(self, index: int, rows: torch.Tensor) -> torch.Tensor:
        if rows is not self._input or index not in self._outputs:
            self._input = rows
            self._outputs = dict(enumerate(self.whole(rows).split_with_sizes(self._sizes, -1)))
        output = self._outputs.pop(index)
        if not self._outputs:
            self._input = None
        return output.contiguous()  # Models reshape it with `view`.
