"""Attention over texts whose tokens are stored without padding, in torch and in an ONNX graph."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch.nn.functional import embedding, pad, scaled_dot_product_attention

MASKED = -30_000.0  # This value is finite in float16 too.


class Layout(NamedTuple):
    """Maps between a padded batch and its rows, of which there is one for each real token."""

    slots: Any
    """The row for each position of the padded batch. Padding repeats the row before it."""
    positions: Any
    """The position of each row, in the flattened batch."""
    bias: Any
    """The additive attention mask, whose axes are texts, heads, queries and keys."""

    @classmethod
    def of(cls, attention_mask: Any, dtype: torch.dtype) -> Layout:
        is_real = attention_mask != 0
        # The first position always gets a row, because the pooler reads it even if it is padding.
        has_row = pad(is_real[:, 1:], (1, 0), value=True).reshape(-1)
        slots = (has_row.cumsum(0) - 1).reshape(is_real.shape)
        bias = (~is_real).to(dtype)[:, None, None, :] * MASKED
        return cls(slots, has_row.nonzero().squeeze(1), bias)

    def padded(self, rows: Any) -> Any:
        return embedding(self.slots, rows)

    def unpadded(self, padded: Any) -> Any:
        return padded.flatten(0, 1).index_select(0, self.positions)


def attend(queries: Any, keys: Any, values: Any, bias: Any, heads: int, scale: float) -> Any:
    """The tensors and the result are padded, with the heads side by side in the last axis."""
    if not (torch.jit.is_tracing() and torch.onnx.is_in_onnx_export()):  # type: ignore[attr-defined,no-untyped-call]
        return _attend(queries, keys, values, bias, heads, scale)
    return _Exported.apply(queries, keys, values, bias, heads, scale)  # type: ignore[no-untyped-call]


def split_heads(padded: Any, heads: int) -> Any:
    texts, width, _ = padded.shape
    return padded.reshape(texts, width, heads, -1).transpose(1, 2)


def _attend(queries: Any, keys: Any, values: Any, bias: Any, heads: int, scale: float) -> Any:
    queries, keys, values = (split_heads(each, heads) for each in (queries, keys, values))
    attended = scaled_dot_product_attention(queries, keys, values, attn_mask=bias, scale=scale)
    return attended.transpose(1, 2).flatten(2)


class _Exported(torch.autograd.Function):
    """Attention that exports as one ONNX Runtime operator, which is twice as fast as its parts."""

    @staticmethod
    def forward(_: Any, *arguments: Any) -> Any:
        return _attend(*arguments)

    @staticmethod
    def symbolic(
        graph: Any, queries: Any, keys: Any, values: Any, bias: Any, heads: int, scale: float
    ) -> Any:
        # The operator needs the bias to have a row for each query.
        count = graph.op("Shape", queries, start_i=1, end_i=2)
        one = graph.op("Constant", value_t=torch.tensor([1]))
        bias = graph.op("Expand", bias, graph.op("Concat", count, one, axis_i=0))
        absent = graph.op("prim::Constant").setType(torch.OptionalType.ofTensor())
        inputs = queries, keys, values, absent, absent, bias
        attended = graph.op(
            "com.microsoft::MultiHeadAttention", *inputs, num_heads_i=heads, scale_f=scale
        )
        return attended.setType(queries.type())
