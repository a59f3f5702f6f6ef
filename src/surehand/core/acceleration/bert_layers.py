"""The BERT family's layers without padding, on the transformers model's own weights.

`attention_interface` is the general way to skip padding. This family does not take it, because
MPNet, DeBERTa and all of transformers 4's BERTs lack that interface, and because a classifier's
last layer can then compute only the token that is read.
"""

from __future__ import annotations

from operator import attrgetter
from typing import Any

import torch

from surehand.core.acceleration.attention import Layout, attend, split_heads

_FEED_FORWARD = (
    *("intermediate.dense", "intermediate.intermediate_act_fn"),
    *("output.dense", "output.LayerNorm"),
)
_BERT = attrgetter(
    *("attention.self.query", "attention.self.key", "attention.self.value"),
    *("attention.output.dense", "attention.output.LayerNorm", *_FEED_FORWARD),
)
# The parts are looked up on each call, so that one that is replaced later, such as by an adapter,
# takes effect.
PARTS = {
    **dict.fromkeys(("bert", "camembert", "electra", "roberta", "xlm-roberta"), _BERT),
    "deberta-v2": attrgetter(  # DeBERTa-v3 is saved under this name too.
        *("attention.self.query_proj", "attention.self.key_proj", "attention.self.value_proj"),
        *("attention.output.dense", "attention.output.LayerNorm", *_FEED_FORWARD),
    ),
    "distilbert": attrgetter(
        *("attention.q_lin", "attention.k_lin", "attention.v_lin"),
        *("attention.out_lin", "sa_layer_norm"),
        *("ffn.lin1", "ffn.activation", "ffn.lin2", "output_layer_norm"),
    ),
    "mpnet": attrgetter(
        *("attention.attn.q", "attention.attn.k", "attention.attn.v"),
        *("attention.attn.o", "attention.LayerNorm", *_FEED_FORWARD),
    ),
}


def incompatibility(base: Any) -> str | None:
    config = base.config
    if getattr(config, "is_decoder", False):
        return "it is a decoder"
    if getattr(config, "position_embedding_type", "absolute") != "absolute":
        return "its positions are relative"
    if config.model_type == "deberta-v2" and not _is_deberta_v3(base):
        return "its attention is not that of DeBERTa-v3"
    return None


def _is_deberta_v3(base: Any) -> bool:
    attention = base.encoder.layer[0].attention.self
    has_both_terms = {"c2p", "p2c"} <= set(attention.pos_att_type)
    is_shared = attention.relative_attention and attention.share_att_key
    return has_both_terms and is_shared and base.encoder.conv is None


class BertLayers(torch.nn.Module):
    """The encoder's layers. With `first_only`, the last computes only the classifier's token."""

    def __init__(self, base: Any, first_only: bool) -> None:
        super().__init__()
        config = base.config
        self.family = config.model_type
        self.blocks = (base.transformer if self.family == "distilbert" else base.encoder).layer
        self.heads = config.num_attention_heads
        terms = 3 if self.family == "deberta-v2" else 1  # The number that a score is the sum of.
        self.scale = (terms * config.hidden_size / self.heads) ** -0.5
        self.first_only = first_only

    def arguments(self, base: Any, inputs: dict[str, Any]) -> tuple[Any, ...]:
        """Run the model's own embeddings, and return the arguments of `forward`."""
        has_token_types = hasattr(base.embeddings, "token_type_embeddings")
        names = ("input_ids", "token_type_ids") if has_token_types else ("input_ids",)
        hidden = base.embeddings(**{name: inputs[name] for name in names if name in inputs})
        if hasattr(base, "embeddings_project"):
            hidden = base.embeddings_project(hidden)
        slots, positions, bias = layout = Layout.of(inputs["attention_mask"], hidden.dtype)
        if self.family == "mpnet":
            bias = bias + base.encoder.compute_position_bias(hidden[:1])
        distances = _distances(base.encoder, hidden) if self.family == "deberta-v2" else ()
        return layout.unpadded(hidden), slots, positions, bias, *distances

    def forward(self, rows: Any, slots: Any, positions: Any, bias: Any, *distances: Any) -> Any:
        layout = Layout(slots, positions, bias)
        for number, block in enumerate(self.blocks, 1):
            parts = PARTS[self.family](block)
            query, key, value, project, first_norm, expand, activate, contract, second_norm = parts
            keys, values = layout.padded(key(rows)), layout.padded(value(rows))
            is_last = self.first_only and number == len(self.blocks)
            if is_last:
                rows, bias = rows.index_select(0, slots[:, 0]), bias[:, :, :1]
            queries = query(rows)[:, None] if is_last else layout.padded(query(rows))
            added = bias
            if distances:
                table, index = distances
                terms = queries, keys, query(table)[None], key(table)[None]
                scores = _distance_scores(index, *(split_heads(each, self.heads) for each in terms))
                added = bias + scores * self.scale
            attended = attend(queries, keys, values, added, self.heads, self.scale)
            attended = attended[:, 0] if is_last else layout.unpadded(attended)
            rows = first_norm(project(attended) + rows)
            rows = second_norm(contract(activate(expand(rows))) + rows)
        return rows


def _distances(encoder: Any, hidden: Any) -> tuple[Any, Any]:
    """Return DeBERTa's embeddings of the distances that occur, and the one for each token pair.

    The library projects all 512 in every layer, which is most of the work for a short text.
    """
    table = encoder.get_rel_embedding()
    index = (encoder.get_rel_pos(hidden)[0] + len(table) // 2).clamp(0, len(table) - 1)
    first, last = torch.stack([index[0, -1], index[-1, 0]]).tolist()
    return table[first : last + 1], index - first


def _distance_scores(index: Any, queries: Any, keys: Any, as_queries: Any, as_keys: Any) -> Any:
    """Score each query against its distance from a key, and each key against that distance."""
    texts, heads, count, _ = queries.shape
    index = index[:count].expand(texts, heads, count, index.shape[1])
    of_queries = (queries @ as_keys.transpose(2, 3)).gather(3, index)
    return of_queries + (as_queries @ keys.transpose(2, 3)).gather(2, index)
