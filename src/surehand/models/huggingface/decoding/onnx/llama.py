"""The passes of Llama, Mistral, Qwen2 and Qwen3."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch

from surehand.core.acceleration.onnx_graph import Graph
from surehand.models.huggingface.decoding.onnx.attention import (
    PROMPT_PADDING,
    attend,
    embedded,
    length_inputs,
    padded,
    padding_inputs,
    unpadded,
)
from surehand.models.huggingface.decoding.onnx.caches import Array, KeyValueArray, array_for
from surehand.models.huggingface.decoding.onnx.head import Head
from surehand.models.huggingface.decoding.onnx.session import CachedSession
from surehand.models.huggingface.decoding.passes import Batch, Passes, Row


class LlamaPasses(Passes):
    prompt_padding = PROMPT_PADDING

    def __init__(self, model: Any, is_int8: bool) -> None:
        super().__init__(model)
        self._session = CachedSession(_build(model, is_int8))
        self._head = Head(model.lm_head, model.model.norm, is_int8)
        layers, heads = model.model.layers, model.config.num_key_value_heads
        self._empty = np.zeros((2 * len(layers), heads, 0, layers[0].self_attn.head_dim))
        self._rotary = self._rotary_inputs(1)

    def new_batch(self) -> Batch:
        return Batch([KeyValueArray(self.spare_columns)])

    def read(self, rows: list[Row], limit: int) -> torch.Tensor:
        done = rows[0].cached
        chunks = [row.tokens[done : done + limit] for row in rows]
        lengths = [done + len(each) for each in chunks]
        cache = array_for(self._empty, len(rows), max(lengths))
        if done:
            cache[:, 0, :, :done] = rows[0].pasts[0]
        logits = self._head.run(self._run(chunks, lengths, cache), rows)
        for index, (row, length) in enumerate(zip(rows, lengths)):
            row.cached, row.pasts = length, [cache[:, index, :, :length]]
        return logits

    def extend(self, batch: Batch, part: slice) -> torch.Tensor:
        rows = batch.rows[part]
        chunks, lengths = [row.tokens[-1:] for row in rows], [row.cached + 1 for row in rows]
        return self._head.run(self._run(chunks, lengths, batch.caches[0].array[:, part]), rows)

    def _run(self, chunks: list[list[int]], lengths: list[int], cache: Array) -> Any:
        """Return the hidden state of each row's last token, which is the head's input."""
        if max(lengths) > len(self._rotary["cos"]):
            self._rotary = self._rotary_inputs(2 * max(lengths))
        counts = list(map(len, chunks))
        inputs = {
            "embedded": embedded(self.model.model, chunks),
            "last_tokens": np.cumsum(counts) - 1,
            **padding_inputs(counts),
            **length_inputs("own", lengths),
            **self._rotary,
        }
        shape = len(chunks), self.model.lm_head.in_features
        return self._session.run(inputs, {"own": cache}, shape)

    def _rotary_inputs(self, positions: int) -> dict[str, Any]:
        cos, sin = self.model.model.rotary_emb(torch.zeros(1), torch.arange(positions)[None])
        half = cos.shape[-1] // 2  # transformers repeats each number.
        return {"cos": cos[0, :, :half].numpy().copy(), "sin": sin[0, :, :half].numpy().copy()}


def _build(model: Any, is_int8: bool) -> Any:
    graph, config = Graph(is_int8), model.config
    hidden, rotary = graph.input("embedded"), (graph.input("cos"), graph.input("sin"))
    heads = {"num_heads": config.num_attention_heads, "kv_num_heads": config.num_key_value_heads}
    for index, layer in enumerate(model.model.layers):
        attention, mlp = layer.self_attn, layer.mlp
        parts = _attention_inputs(graph, graph.rms_norm(hidden, layer.input_layernorm), attention)
        attended = attend(
            graph, "own", index, parts, rotary, do_rotary=1, scale=attention.scaling, **heads
        )
        hidden = graph.linear(unpadded(graph, attended), attention.o_proj, plus=hidden)
        rows = graph.rms_norm(hidden, layer.post_attention_layernorm)
        gate = graph.activate(graph.linear(rows, mlp.gate_proj), config.hidden_act)
        rows = graph.add("Mul", gate, graph.linear(rows, mlp.up_proj))
        hidden = graph.linear(rows, mlp.down_proj, plus=hidden)
    last = graph.add("Gather", hidden, graph.input("last_tokens", np.int64))
    return graph.session(graph.rms_norm(last, model.model.norm))


def _attention_inputs(graph: Graph, rows: str, attention: Any) -> list[str]:
    layers = attention.q_proj, attention.k_proj, attention.v_proj
    if not hasattr(attention, "q_norm"):
        return [padded(graph, graph.linear(rows, *layers))]
    parts = [graph.linear(rows, each) for each in layers]
    for index, norm in enumerate((attention.q_norm, attention.k_norm)):
        heads = graph.rms_norm(graph.reshape(parts[index], -1, attention.head_dim), norm)
        parts[index] = graph.reshape(heads, -1, layers[index].out_features)
    return [padded(graph, each) for each in parts]
