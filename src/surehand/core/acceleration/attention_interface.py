"""Runs a transformers model's own code without padding, through the library's attention interface.

The real tokens of all the texts go through the model as one sequence, each with its position in its
own text. Only attention mixes tokens, so only attention is replaced, by one that keeps texts apart.
"""

from __future__ import annotations

from contextvars import ContextVar
from typing import Any

import torch

from surehand.core.acceleration.attention import MASKED, Layout, attend

# A family belongs here if nothing but its attention mixes tokens or reads the sequence's length.
FAMILIES = (
    *("eurobert", "gemma3_text", "jina_embeddings_v3", "llama", "mistral"),
    *("modernbert", "nomic_bert", "qwen2", "qwen3"),
)

_NAME = "surehand_sdpa"
_layout: ContextVar[Layout | None] = ContextVar("layout", default=None)


def incompatibility(base: Any) -> str | None:
    config = base.config
    if not base._supports_attention_backend:
        return "this version of transformers cannot replace its attention"
    if config._attn_implementation not in ("sdpa", _NAME):
        return f"its attention is {config._attn_implementation}"
    if getattr(config, "attn_logit_softcapping", None):
        return "its attention scores are capped"
    kinds = str([getattr(part, "rope_type", "") for part in base.modules()])
    if "dynamic" in kinds or "longrope" in kinds:
        return "its rotary embedding changes with a text's length"
    return None


def restore_attention(base: Any) -> None:
    if base.config._attn_implementation == _NAME:
        base.config._attn_implementation = "sdpa"


class LibraryLayers(torch.nn.Module):
    """The model from its token embeddings on. Other calls of the model still use plain SDPA."""

    first_only = False

    def __init__(self, base: Any) -> None:
        super().__init__()
        self.base = base
        _register()
        base.config._attn_implementation = _NAME

    def __setstate__(self, state: dict[str, Any]) -> None:
        _register()  # The model may have been sent to another process.
        super().__setstate__(state)  # type: ignore[no-untyped-call]

    @property
    def keeps_texts_apart(self) -> bool:
        """This is false once a handler has set the model's attention itself."""
        return bool(self.base.config._attn_implementation == _NAME)

    def arguments(self, base: Any, inputs: dict[str, Any]) -> tuple[Any, ...]:
        """Look the tokens up, and return the arguments of `forward`."""
        layout = Layout.of(inputs["attention_mask"], base.dtype)
        return base.get_input_embeddings()(layout.unpadded(inputs["input_ids"])), *layout

    def forward(self, rows: Any, slots: Any, positions: Any, bias: Any) -> Any:
        if not self.keeps_texts_apart:
            raise RuntimeError("the model's attention was changed after load")
        columns = (positions % slots.shape[1])[None]
        inputs = {"inputs_embeds": rows[None], "position_ids": columns, "use_cache": False}
        token = _layout.set(Layout(slots, positions, bias))
        try:
            # With no mask, the library would make its own from where the positions start again.
            mask = torch.ones_like(columns)
            return type(self.base).forward(self.base, attention_mask=mask, **inputs)[0][0]
        finally:
            _layout.reset(token)


def _register() -> None:
    from transformers import AttentionInterface, AttentionMaskInterface

    AttentionInterface.register(_NAME, _attention)
    AttentionMaskInterface.register(_NAME, _mask)


def _mask(**arguments: Any) -> Any:
    """Apply the library's rule, such as a causal one or a sliding window, within each text."""
    layout = _layout.get()
    if layout is None:
        from transformers import AttentionMaskInterface

        return AttentionMaskInterface()["sdpa"](**arguments)
    columns = torch.arange(layout.slots.shape[1], device=layout.slots.device)
    is_allowed = arguments["mask_function"](0, 0, columns[:, None], columns[None])
    return torch.where(is_allowed, layout.bias, MASKED)


def _attention(module: Any, queries: Any, keys: Any, values: Any, mask: Any, **options: Any) -> Any:
    """The library's tensors have the axes batch, heads, tokens and channels."""
    layout = _layout.get()
    if layout is None:
        from transformers import AttentionInterface

        return AttentionInterface()["sdpa"](module, queries, keys, values, mask, **options)
    groups = getattr(module, "num_key_value_groups", 1)
    heads = module.config.num_attention_heads
    queries, keys, values = (each.transpose(1, 2) for each in (queries, keys, values))
    if groups > 1:
        keys, values = (torch.stack([each] * groups, 3) for each in (keys, values))
    queries, keys, values = (
        layout.padded(each.reshape(-1, heads * module.head_dim)) for each in (queries, keys, values)
    )
    attended = attend(queries, keys, values, mask, heads, options["scaling"])
    return layout.unpadded(attended).reshape(1, -1, heads, module.head_dim), None
