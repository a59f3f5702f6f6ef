"""How many tokens a network can read in one pass."""

from __future__ import annotations

from typing import Any

from surehand.core.errors import SetupError

_TABLES = ("position_embeddings", "embed_positions", "positions_embed", "pos_encoding", "wpe")
_CONFIG_KEYS = ("max_position_embeddings", "max_encoder_position_embeddings", "max_seq_len")


def token_limit(model: Any, tokenizer: Any, wanted: int | None = None) -> int:
    """Return the most tokens for one pass: `wanted` if it is given, or else the model's limit."""
    positions = _stated_positions(model)
    # A tokenizer with no limit reports 1e30.
    known = [limit for limit in (tokenizer.model_max_length, positions) if 0 < limit < 10**9]
    if wanted is None:
        return int(min(known, default=512))
    if wanted <= tokenizer.num_special_tokens_to_add(pair=True) or 0 < positions < wanted:
        maximum = f" and at most {positions}" if positions > 0 else ""
        raise SetupError(f"handler: max_length must leave room for text{maximum}, not {wanted}.")
    return wanted


def within_positions(model: Any, saved: int) -> int:
    """Lower a length that a library saved with the model, if the network would fail on it.

    Only a table of positions sets such a limit. A network with rotary or relative positions reads
    past the number in its config, and its library lets it.
    """
    positions = _stated_positions(model)
    # MPT builds its table in each pass.
    has_table = _tables(model) or model.config.model_type == "mpt"
    return min(saved, positions) if positions > 0 and has_table else saved


def _stated_positions(model: Any) -> int:
    """Return the number of positions for the input, or a number below 1 if there is no limit."""
    config = getattr(_reader(model), "config", model.config).get_text_config()
    positions = next(filter(None, (getattr(config, key, None) for key in _CONFIG_KEYS)), -1)
    for name, table in _tables(model):
        if (
            name.endswith(".position_embeddings")
            and getattr(table, "padding_idx", None) is not None
        ):
            # RoBERTa's positions start after the padding index.
            return int(positions - table.padding_idx - 1)
    return int(positions)


def _reader(model: Any) -> Any:
    """Return the part of the network that reads the text. An encoder may have its own limit."""
    reads_text = model.config.is_encoder_decoder and model.main_input_name == "input_ids"
    if not reads_text:
        return model
    # In transformers 4, a classifier such as BART's has no `get_encoder` of its own.
    return (model if hasattr(model, "get_encoder") else model.base_model).get_encoder()


def _tables(model: Any) -> list[tuple[str, Any]]:
    reader = _reader(model)
    parts = (*reader.named_modules(prefix="model"), *reader.named_buffers("model"))
    return [(name, part) for name, part in parts if name.endswith(_TABLES)]
