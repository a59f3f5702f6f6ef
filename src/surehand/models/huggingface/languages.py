"""Chooses the languages of a translator that knows several, such as NLLB, M2M100 or mBART."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from surehand.core.errors import InvalidInput, nearest, quote

LANGUAGE_PARAMETERS = ("src_lang", "tgt_lang")
AUTO = "auto"
"""As tgt_lang, it lets the model choose, which suits one that was tuned on a single language."""

_CODE = re.compile(r"[a-z]{3}_[A-Z][a-z]{3}|[a-z]{2}_[A-Z]{2}")  # As in fra_Latn or fr_XX.
_MARIAN_MARK = re.compile(r">>(\w+)<<")
_MAX_SHOWN = 8


def check_language(name: str, code: str, known: Collection[str]) -> str:
    """Return the code, or refuse it and suggest the known codes that are most like it."""
    if code in known:
        return code
    by_lower = {each.lower(): each for each in sorted(known)}
    start = re.split("[_-]", code.lower(), maxsplit=1)[0]  # For fr_FR, this finds fr_XX.
    alike = [each for lower, each in by_lower.items() if start and lower.startswith(start)]
    closest = nearest(code, by_lower, cutoff=0.5)
    alike = alike or ([by_lower[closest]] if closest else [])
    hint = f"Did you mean {' or '.join(map(quote, alike[:_MAX_SHOWN]))}?"
    raise InvalidInput(f"unknown {name} {quote(code)}. {hint if alike else _some_of(known)}")


def _some_of(codes: Collection[str]) -> str:
    shown = sorted(codes)[:: max(1, len(codes) // _MAX_SHOWN)]
    return f"The model's codes include {', '.join(shown)}."


class Languages:
    """A model's language codes, and how each reaches it. A model may have none."""

    def __init__(self, tokenizer: Any, generation_config: Any) -> None:
        self._tokenizer, self._config = tokenizer, generation_config
        self._ids = _language_ids(tokenizer)
        self._marks = [mark[2:-2] for mark in getattr(tokenizer, "supported_language_codes", ())]
        self.codes = {"src_lang": list(self._ids), "tgt_lang": list(self._ids) or self._marks}
        """The values that each of the two parameters takes."""
        # The first mBART starts its output with the language. Later models put it second.
        is_first = type(tokenizer).__name__ in ("MBartTokenizer", "MBartTokenizerFast")
        self._setting = "decoder_start_token_id" if is_first else "forced_bos_token_id"

    def check(self, given: Mapping[str, Any]) -> None:
        for name, codes in self.codes.items():
            if codes and given.get(name) is not None and (name, given[name]) != ("tgt_lang", AUTO):
                check_language(name, given[name], codes)

    @contextmanager
    def reading(self, source: str | None) -> Iterator[None]:
        """Make the tokenizer mark texts as being in this language, for this block only."""
        if source is None or not self._ids:
            yield
            return
        usual, self._tokenizer.src_lang = self._tokenizer.src_lang, source
        try:
            yield
        finally:
            self._tokenizer.src_lang = usual

    def marked(self, text: str, target: str | None, default: str | None) -> str:
        """Put a mark such as >>fra<< before the text, if that is how the model takes its target."""
        if not self._marks:
            return text
        own, wanted = _MARIAN_MARK.match(text), target or default
        if not own:
            return text if wanted in (None, AUTO) else f">>{wanted}<< {text}"
        check_language("language", own[1], self._marks)
        if target not in (None, AUTO, own[1]):
            raise InvalidInput(f"the text starts with {own[0]}, but tgt_lang is {quote(target)}")
        return text

    def settings(self, target: str | None) -> tuple[tuple[str, int | None], ...]:
        """Return the arguments of `generate` that choose this target language."""
        if target == AUTO and self.lacks_target:
            return ((self._setting, None),)
        if target is None and self.lacks_target:
            target = self._tokenizer.tgt_lang  # Fine-tuning saves this.
        return ((self._setting, self._ids[target]),) if target in self._ids else ()

    @property
    def lacks_target(self) -> bool:
        """Whether the model would pick any language, unless it is given one."""
        return (
            self._setting == "forced_bos_token_id"
            and bool(self._ids)
            and self._config.forced_bos_token_id is None
            and self._config.decoder_start_token_id not in self._ids.values()
        )

    def no_target(self) -> InvalidInput:
        return InvalidInput(
            'this model translates into many languages. Name one as "tgt_lang" in "parameters", '
            f"or set a default with --set handler.tgt_lang=CODE. {_some_of(self._ids)} If it was "
            f'tuned to write one language, give "{AUTO}".'
        )


def _language_ids(tokenizer: Any) -> dict[str, int]:
    if hasattr(tokenizer, "get_lang_id"):  # M2M100's tokens, such as __fr__, are not its codes.
        return {code: tokenizer.get_lang_id(code) for code in tokenizer.lang_code_to_id}
    if not hasattr(tokenizer, "src_lang"):
        return {}
    tokens = {*tokenizer.all_special_tokens, *tokenizer.get_added_vocab()}
    return {code: tokenizer.convert_tokens_to_ids(code) for code in filter(_CODE.fullmatch, tokens)}
