"""The passes of T5, Flan-T5 and mT5."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch

from surehand.core.acceleration.onnx_graph import Graph
from surehand.core.acceleration.onnx_sessions import CONTRIB
from surehand.models.huggingface.decoding.onnx.attention import (
    PROMPT_PADDING,
    attend,
    embedded,
    length_inputs,
    padded,
    padding_inputs,
    unpadded,
)
from surehand.models.huggingface.decoding.onnx.caches import KeyValueArray
from surehand.models.huggingface.decoding.onnx.head import Head
from surehand.models.huggingface.decoding.onnx.session import CachedSession
from surehand.models.huggingface.decoding.passes import Batch, Passes, Row

_SPARE_SOURCE_COLUMNS = 16  # A slightly longer text can then join without a copy.
_MASKED = np.float32(-1e30)


class T5Passes(Passes):
    prompt_padding = PROMPT_PADDING

    def __init__(self, model: Any, is_int8: bool) -> None:
        super().__init__(model)
        self._encoder_bias, self._decoder_bias = map(_PositionBias, (model.encoder, model.decoder))
        self._encode = _build_encoder(model, is_int8)
        self._decode = CachedSession(_build_decoder(model, is_int8))
        self._head = Head(model.lm_head, model.decoder.final_layer_norm, is_int8)

    def new_batch(self) -> Batch:
        return Batch([KeyValueArray(self.spare_columns), KeyValueArray(_SPARE_SOURCE_COLUMNS)])

    def read(self, rows: list[Row], limit: int) -> None:
        """Leave each row's last token to the next step, which saves a pass of the decoder."""
        counts, config = [len(row.source) for row in rows], self.model.config
        columns = np.arange(max(counts))
        inputs = {
            "embedded": embedded(self.model.encoder, [row.source for row in rows]),
            "bias": self._encoder_bias.at(columns - columns[:, None])[None],
            "mask": (columns < np.array(counts)[:, None]).astype(np.int32),
            **padding_inputs(counts),
        }
        [cross] = self._encode.run(None, inputs)
        cross = cross.reshape(len(cross), -1, config.num_heads, config.d_kv).transpose(1, 2, 0, 3)
        for row, past in zip(rows, np.split(cross, np.cumsum(counts), axis=2)):
            row.pasts = [past[:, :, :0], past]
            if len(row.tokens) > 1:
                self._catch_up(row)

    def _catch_up(self, row: Row) -> None:
        """Cache the earlier tokens of a row that lost its cache, or has a start of several."""
        batch, copy = self.new_batch(), Row([], row.source, pasts=row.pasts)
        batch.add(copy)
        for token in row.tokens[:-1]:
            copy.tokens.append(token)
            batch.prepare_step()
            self.extend(batch, slice(0, 1))
            batch.finish_step()
        batch.remove(copy, keeps_cache=True)
        row.cached, row.pasts = copy.cached, copy.pasts

    def extend(self, batch: Batch, part: slice) -> torch.Tensor:
        rows, (own, cross) = batch.rows[part], batch.caches
        positions, sources = (np.array(each.lengths[part])[:, None] for each in (own, cross))
        own_bias = self._decoder_bias.at(np.arange(positions.max() + 1) - positions)
        cross_bias = _MASKED * (np.arange(sources.max() + 1) >= sources)
        inputs = {
            "embedded": embedded(self.model.decoder, [row.tokens[-1:] for row in rows]),
            "own.bias": own_bias.transpose(1, 0, 2)[:, :, None],
            "cross.bias": cross_bias[:, None, None],
            "shape": np.array([len(rows), 1, -1]),
            **length_inputs("own", [row.cached + 1 for row in rows]),
            **length_inputs("cross", [len(row.source) + 1 for row in rows]),
        }
        caches = {"own": own.array[:, part], "cross": cross.array[:, part]}
        hidden = self._decode.run(inputs, caches, (len(rows), self.model.lm_head.in_features))
        return self._head.run(hidden, rows)


class _PositionBias:
    def __init__(self, stack: Any) -> None:
        attention = stack.block[0].layer[0].SelfAttention
        self._reach = reach = attention.relative_attention_max_distance
        # The last query has keys at every distance up to the reach, past which nothing changes.
        self._biases = attention.compute_bias(reach + 1, 2 * reach + 1)[0, :, -1].detach().numpy()

    def at(self, distances: Any) -> Any:
        """Return each head's bias for keys at these distances after their queries."""
        return self._biases[:, distances.clip(-self._reach, self._reach) + self._reach]


def _build_encoder(model: Any, is_int8: bool) -> Any:
    """The graph returns the keys and values of every cross-attention layer, side by side."""
    graph = Graph(is_int8)
    hidden, masks = graph.input("embedded"), [graph.input("mask", np.int32), graph.input("bias")]
    for block in model.encoder.block:
        own, feed_forward = block.layer
        attention, rows = own.SelfAttention, graph.rms_norm(hidden, own.layer_norm)
        layers = attention.q, attention.k, attention.v
        parts = [padded(graph, graph.linear(rows, each)) for each in layers]
        attended = graph.add(
            "MultiHeadAttention",
            *(*parts, "", *masks),
            domain=CONTRIB,
            num_heads=attention.n_heads,
            scale=1.0,
            mask_filter_value=float(_MASKED),
        )
        hidden = graph.linear(unpadded(graph, attended), attention.o, plus=hidden)
        hidden = _feed_forward(graph, hidden, feed_forward, model.config)
    cross = [block.layer[1].EncDecAttention for block in model.decoder.block]
    projections = [layer for each in cross for layer in (each.k, each.v)]
    rows = graph.rms_norm(hidden, model.encoder.final_layer_norm)
    return graph.session(graph.linear(rows, *projections))


def _build_decoder(model: Any, is_int8: bool) -> Any:
    """Each row has one token, so attention needs no padding, but only another axis."""
    graph, config = Graph(is_int8), model.config
    hidden, width = graph.input("embedded"), config.num_heads * config.d_kv
    heads = {"num_heads": config.num_heads, "kv_num_heads": config.num_heads, "scale": 1.0}

    def with_token_axis(rows: str) -> str:
        # From a constant shape, ONNX Runtime would infer a wrong one for the cache.
        return graph.add("Reshape", rows, graph.input("shape", np.int64))

    def add_attention(cache: str, index: int, parts: list[str], output: Any) -> str:
        attended = attend(graph, cache, index, parts, bias=graph.input(f"{cache}.bias"), **heads)
        return graph.linear(graph.reshape(attended, -1, width), output, plus=hidden)

    for index, block in enumerate(model.decoder.block):
        own, cross, feed_forward = block.layer
        attention, rows = own.SelfAttention, graph.rms_norm(hidden, own.layer_norm)
        joined = with_token_axis(graph.linear(rows, attention.q, attention.k, attention.v))
        hidden = add_attention("own", index, [joined], attention.o)
        attention, rows = cross.EncDecAttention, graph.rms_norm(hidden, cross.layer_norm)
        # The operator must be given a new key and value, which cross-attention does not have.
        # So it gets the queries in their place, and the bias masks that column.
        queries = with_token_axis(graph.linear(rows, attention.q))
        hidden = add_attention("cross", index, [queries] * 3, attention.o)
        hidden = _feed_forward(graph, hidden, feed_forward, config)
    rows = graph.rms_norm(hidden, model.decoder.final_layer_norm)
    if _scales_outputs(model):
        rows = graph.add("Mul", rows, graph.constant(np.float32(config.d_model**-0.5)))
    return graph.session(rows)


def _scales_outputs(model: Any) -> bool:
    """transformers 4 has only the second setting, and transformers 5 never scales mT5's."""
    config = model.config
    scales = getattr(config, "scale_decoder_outputs", config.tie_word_embeddings)
    return bool(scales and config.model_type == "t5")


def _feed_forward(graph: Graph, hidden: str, layer: Any, config: Any) -> str:
    dense, rows = layer.DenseReluDense, graph.rms_norm(hidden, layer.layer_norm)
    if config.is_gated_act:
        gate = graph.activate(graph.linear(rows, dense.wi_0), config.dense_act_fn)
        rows = graph.add("Mul", gate, graph.linear(rows, dense.wi_1))
    else:
        rows = graph.activate(graph.linear(rows, dense.wi), config.dense_act_fn)
    return graph.linear(rows, dense.wo, plus=hidden)
