"""Runs a transformers encoder with its linear layers on the real tokens alone."""

from __future__ import annotations

import copy
from typing import Any, Union

from surehand.core.acceleration import attention_interface, bert_layers
from surehand.core.acceleration.attention import Layout
from surehand.core.acceleration.attention_interface import LibraryLayers
from surehand.core.acceleration.bert_layers import BertLayers

Inputs = dict[str, Any]
Layers = Union["BertLayers", "LibraryLayers"]
"""Their `forward` takes rows, a `Layout`'s fields and any tensors that all the texts share."""


def is_in_family(base: Any) -> bool:
    return base.config.model_type in (*bert_layers.PARTS, *attention_interface.FAMILIES)


def incompatibility(base: Any, runtime: str) -> str | None:
    """Return why a model of those families must keep its own `forward`, or None."""
    config = base.config
    if not type(base).__module__.startswith("transformers.models."):
        return "it has code of its own"
    if config.output_hidden_states or config.output_attentions:
        return "its config asks for every layer's output"
    if any(part._forward_hooks or part._forward_pre_hooks for part in base.modules()):
        return "it has hooks"
    if config.model_type in bert_layers.PARTS:
        return bert_layers.incompatibility(base)
    if runtime == "compile":
        return "torch.compile cannot follow another attention through the library's code"
    return attention_interface.incompatibility(base)


def layers_of(network: Any) -> Layers:
    base = network.base_model
    if base.config.model_type in bert_layers.PARTS:
        return BertLayers(base, type(network).__name__.endswith("SequenceClassification"))
    return LibraryLayers(base)


def run_network(network: Any, layers: Layers, run: Any, inputs: Inputs, **for_head: Any) -> Any:
    """Call `run`, which is `layers` in some runtime, and then the network's own head."""
    from transformers.modeling_outputs import BaseModelOutputWithPoolingAndCrossAttentions

    base, mask = network.base_model, inputs["attention_mask"]
    arguments = layers.arguments(base, _trimmed(inputs))
    rows, slots = run(*arguments), arguments[1]
    if not layers.first_only and slots.shape != mask.shape:
        slots = Layout.of(mask, rows.dtype).slots
    hidden = rows[:, None] if layers.first_only else rows[slots]
    pooler = getattr(base, "pooler", None)
    output = BaseModelOutputWithPoolingAndCrossAttentions(
        last_hidden_state=hidden, pooler_output=pooler and pooler(hidden)
    )
    if base is network:
        return output
    # Change shallow copies, because another thread may be running the model.
    head, stub = copy.copy(network), copy.copy(base)
    stub.forward = lambda *_, **__: output
    head._modules = {**head._modules, head.base_model_prefix: stub}
    return type(head).forward(head, **inputs, **for_head)


def _trimmed(inputs: Inputs) -> Inputs:
    """Drop the last columns if they hold only padding. On a GPU, looking would mean waiting."""
    mask = inputs["attention_mask"]
    if not mask.is_cpu or mask[:, -1].any() or not mask.any():
        return inputs
    width = int(mask.any(0).nonzero()[-1]) + 1
    return {name: each[:, :width] for name, each in inputs.items()}
