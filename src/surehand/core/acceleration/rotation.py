"""Rotates the hidden states of the Llama family by changing its weights, before they are quantised.

The answers stay the same, since RMS normalisation commutes with a rotation. But the few very large
channels are spread over all, which leaves int8 more bits for the rest.
"""

from __future__ import annotations

from typing import Any

import torch

_FAMILIES = ("llama", "mistral", "qwen2", "qwen3")


@torch.no_grad()
def rotate_hidden_states(network: Any) -> None:
    """Change a float32 network in place. Any other family is left as it is."""
    if network.config.model_type not in _FAMILIES:
        return
    body, size = network.model, network.config.hidden_size
    noise = torch.randn(size, size, generator=torch.Generator().manual_seed(0))
    rotation = torch.linalg.qr(noise).Q

    def rotate_inputs(norm: Any, *layers: Any) -> None:
        for layer in layers:  # A new parameter, since the head may share the embeddings' one.
            layer.weight = torch.nn.Parameter((layer.weight * norm.weight) @ rotation)
        norm.weight.fill_(1)

    rotate_inputs(body.norm, network.lm_head)
    body.embed_tokens.weight.copy_(body.embed_tokens.weight @ rotation)
    for block in body.layers:
        attention, mlp = block.self_attn, block.mlp
        rotate_inputs(block.input_layernorm, attention.q_proj, attention.k_proj, attention.v_proj)
        rotate_inputs(block.post_attention_layernorm, mlp.gate_proj, mlp.up_proj)
        for layer in (attention.o_proj, mlp.down_proj):
            for each in layer.parameters():
                each.copy_(rotation.T @ each)
