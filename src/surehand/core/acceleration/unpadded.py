"""The BERT family's layers without padding, on the transformers model's own weights.

Linear layers run on the real tokens alone. Only attention sees a padded view.
"""

from __future__ import annotations

from operator import attrgetter
from typing import Any

import torch
from torch.nn.functional import embedding, pad, scaled_dot_product_attention

# The parts are looked up on each call, so that one that is replaced later, such as by an adapter,
# takes effect.
_BERT = attrgetter(
    *("attention.self.query", "attention.self.key", "attention.self.value"),
    *("attention.output.dense", "attention.output.LayerNorm"),
    *("intermediate.dense", "intermediate.intermediate_act_fn", "output.dense", "output.LayerNorm"),
)
_DISTILBERT = attrgetter(
    *("attention.q_lin", "attention.k_lin", "attention.v_lin"),
    *("attention.out_lin", "sa_layer_norm"),
    *("ffn.lin1", "ffn.activation", "ffn.lin2", "output_layer_norm"),
)
_FAMILY = ("bert", "camembert", "distilbert", "electra", "roberta", "xlm-roberta")
_MASKED = -30_000.0  # This value is finite in float16 too.
_ONNX_INT32 = 6


def is_in_family(base: Any) -> bool:
    return base.config.model_type in _FAMILY


def incompatibility(base: Any) -> str | None:
    """Return why a model of the BERT family must keep its own `forward`, or None."""
    config = base.config
    if not type(base).__module__.startswith("transformers.models."):
        return "it has code of its own"
    if getattr(config, "is_decoder", False):
        return "it is a decoder"
    if getattr(config, "position_embedding_type", "absolute") != "absolute":
        return "its positions are relative"
    if config.output_hidden_states or config.output_attentions:
        return "its config asks for every layer's output"
    if any(part._forward_hooks or part._forward_pre_hooks for part in base.modules()):
        return "it has hooks"
    return None


class UnpaddedLayers(torch.nn.Module):
    """The encoder's layers. With `first_only`, the last computes only the classifier's token."""

    def __init__(self, base: Any, first_only: bool) -> None:
        super().__init__()
        self.is_distilled = base.config.model_type == "distilbert"
        self.blocks = (base.transformer if self.is_distilled else base.encoder).layer
        self.heads = base.config.num_attention_heads
        self.width = base.config.hidden_size
        self.first_only = first_only

    def forward(self, rows: Any, slots: Any, positions: Any, bias: Any) -> Any:
        """Run the layers on `rows`, which holds a vector for each real token.

        `slots` gives the row for each position of the padded batch, `positions` gives the position
        of each row, and `bias` is the additive attention mask.
        """
        is_export = torch.jit.is_tracing() and torch.onnx.is_in_onnx_export()  # type: ignore[attr-defined,no-untyped-call]
        attend: Any = _Attention.apply if is_export else _attend
        for number, block in enumerate(self.blocks, 1):
            parts = (_DISTILBERT if self.is_distilled else _BERT)(block)
            query, key, value, project, first_norm, expand, activate, contract, second_norm = parts
            keys, values = _padded(key(rows), slots), _padded(value(rows), slots)
            is_last = self.first_only and number == len(self.blocks)
            if is_last:
                rows = rows.index_select(0, slots[:, 0])
                queries = query(rows)[:, None]
            else:
                queries = _padded(query(rows), slots)
            attended = attend(queries, keys, values, bias, self.heads).reshape(-1, self.width)
            rows = first_norm(
                project(attended if is_last else attended.index_select(0, positions)) + rows
            )
            rows = second_norm(contract(activate(expand(rows))) + rows)
        return rows


def _padded(rows: Any, slots: Any) -> Any:
    return embedding(slots, rows)


def _attend(queries: Any, keys: Any, values: Any, bias: Any, heads: int) -> Any:
    split = (each.unflatten(2, (heads, -1)).transpose(1, 2) for each in (queries, keys, values))
    return scaled_dot_product_attention(*split, attn_mask=bias).transpose(1, 2)  # type: ignore[misc]


class _Attention(torch.autograd.Function):
    """Attention that exports as one ONNX Runtime operator, which is twice as fast as its parts."""

    @staticmethod
    def forward(_: Any, *arguments: Any) -> Any:
        return _attend(*arguments).flatten(2)

    @staticmethod
    def symbolic(graph: Any, queries: Any, keys: Any, values: Any, bias: Any, heads: int) -> Any:
        axes = graph.op("Constant", value_t=torch.tensor([1, 2]))
        zero = graph.op("Constant", value_t=torch.tensor(0.0))
        is_real = graph.op("Equal", graph.op("Squeeze", bias, axes), zero)
        mask = graph.op("Cast", is_real, to_i=_ONNX_INT32)
        no_bias = graph.op("prim::Constant").setType(torch.OptionalType.ofTensor())
        inputs = queries, keys, values, no_bias, mask
        attended = graph.op("com.microsoft::MultiHeadAttention", *inputs, num_heads_i=heads)
        return attended.setType(queries.type())


def unpad(base: Any, inputs: dict[str, Any]) -> tuple[Any, Any, Any, Any]:
    """Run the model's own embeddings, and return the arguments of `UnpaddedLayers`."""
    has_token_types = hasattr(base.embeddings, "token_type_embeddings")
    names = ("input_ids", "token_type_ids") if has_token_types else ("input_ids",)
    hidden = base.embeddings(**{name: inputs[name] for name in names if name in inputs})
    if hasattr(base, "embeddings_project"):
        hidden = base.embeddings_project(hidden)
    is_real = inputs["attention_mask"] != 0
    bias = (~is_real).to(hidden.dtype)[:, None, None, :] * _MASKED
    # The first position always gets a row, because the pooler reads it even if it is padding.
    has_row = pad(is_real[:, 1:], (1, 0), value=True).reshape(-1)
    positions = has_row.nonzero().squeeze(1)
    slots = (has_row.cumsum(0) - 1).reshape(is_real.shape)
    return hidden.flatten(0, 1).index_select(0, positions), slots, positions, bias
