"""How much a model can read, and how much one request may ask for."""

from __future__ import annotations

from typing import Any, TypeVar

from surehand.core.errors import InvalidInput, SetupError

# Bounds the work of tokenising. Words never come near it, but a run of spaces, which may make no
# token, can: a text is then cut or refused although its tokens would have fitted.
CHARACTERS_PER_TOKEN = 200

_Number = TypeVar("_Number", int, float)


def within(name: str, value: _Number, least: float, most: float) -> _Number:
    if not least <= value <= most:
        raise InvalidInput(f"{name} must be from {least:,} to {most:,}")
    return value


def check_unicode(text: str) -> str:
    """JSON can spell a character that no tokenizer takes."""
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InvalidInput(f"character {error.start} is half of a surrogate pair") from None
    return text


def too_long(what: str, limit: int) -> InvalidInput:
    return InvalidInput(f"the {what} has more than {limit:,} tokens. Shorten it")


def count_tokens(tokenizer: Any, text: str, limit: int, what: str = "text") -> int:
    """Without special tokens. Refuses a text that has more than `limit`."""
    if len(text) <= limit * CHARACTERS_PER_TOKEN:
        tokens = tokenizer(check_unicode(text), add_special_tokens=False, verbose=False)
        if len(tokens["input_ids"]) <= limit:
            return len(tokens["input_ids"])
    raise too_long(what, limit)


def token_limit(model: Any, tokenizer: Any, wanted: int | None = None) -> int:
    """The most tokens in one pass: `wanted` if the model has room, else all that it can read."""
    positions = getattr(model.config.get_text_config(), "max_position_embeddings", None) or -1
    table = getattr(getattr(model.base_model, "embeddings", None), "position_embeddings", None)
    if getattr(table, "padding_idx", None) is not None:
        positions -= getattr(table, "padding_idx", 0) + 1  # RoBERTa counts from after that index.
    # A tokenizer with no limit says 1e30, and a model with none says -1.
    known = [limit for limit in (tokenizer.model_max_length, positions) if 0 < limit < 10**9]
    if wanted is None:
        return int(min(known, default=512))
    if wanted <= tokenizer.num_special_tokens_to_add(pair=True) or 0 < positions < wanted:
        most = f" and at most {positions}" if positions > 0 else ""
        raise SetupError(f"handler: max_length must leave room for text{most}, not {wanted}.")
    return wanted
