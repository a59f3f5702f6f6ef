"""Turns a growing list of tokens into pieces of text, and finds stop strings in it."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any, Callable

from surehand.core.errors import InvalidInput

Decode = Callable[[list[int], bool], str]
"""Returns the text of some new tokens. The flag says whether they directly follow the prompt."""

_MAX_STOPS = 16
_MAX_STOP_LENGTH = 256
_INCOMPLETE = "\N{REPLACEMENT CHARACTER}"
_BYTE_TOKEN = re.compile("<0x[0-9A-Fa-f]{2}>")
_CLEANUP_REACH = 3  # The longest text before which a tokenizer removes a space is "n't".


def check_stops(stop: str | Sequence[str] | None) -> tuple[str, ...]:
    stops = (stop,) if isinstance(stop, str) else tuple(stop or ())
    if len(stops) > _MAX_STOPS or any(len(each) > _MAX_STOP_LENGTH for each in stops):
        raise InvalidInput(
            f"stop takes at most {_MAX_STOPS} texts, of at most {_MAX_STOP_LENGTH} characters each"
        )
    return tuple(filter(None, stops))  # Clients send "" to mean none.


def before_stop(text: str, stops: Sequence[str]) -> str:
    return text[: min((text.index(stop) for stop in stops if stop in text), default=None)]


def removes_spaces(tokenizer: Any, decode: Decode) -> bool:
    """Whether `decode` removes the space before punctuation, as `clean_up_tokenization` does."""
    tokens = tokenizer.encode("a . a , a ? a !", add_special_tokens=False)
    return bool(decode(tokens, False) != decode_verbatim(tokenizer, tokens))


class Detokenizer:
    """Decodes only the last few tokens at each step, and holds back text that may yet change."""

    def __init__(
        self, tokenizer: Any, decode: Decode, stops: Sequence[str], removes_spaces: bool
    ) -> None:
        self._tokenizer, self._decode, self.stops = tokenizer, decode, stops
        self._removes_spaces = removes_spaces
        self._tokens: list[int] = []
        # A token's text depends on its neighbour, so the window starts with settled tokens.
        self._window_start = self._settled = 0
        self._context = ""
        self._unsent = ""
        self._sent = 0
        self.has_stopped = False

    def add(self, token: int) -> str:
        """Return the text that this token makes safe to send, which may be empty."""
        self._tokens.append(token)
        window = self._tokens[self._window_start :]
        new = self._decode(window, not self._settled)[len(self._context) :]
        text = self._unsent + new.rstrip(_INCOMPLETE)
        self.has_stopped = any(stop in text for stop in self.stops)
        if self.has_stopped or not new or new.endswith(_INCOMPLETE) or self._may_change(window):
            return ""
        self._window_start, self._settled = self._settled, len(self._tokens)
        self._context = self._decode(self._tokens[self._window_start :], False)
        safe = self._start_of_partial_stop(text)
        self._unsent = text[safe:]
        self._sent += safe
        return text[:safe]

    def finish(self) -> str:
        """Return the rest of the text, up to the first stop string."""
        return before_stop(self._decode(self._tokens, True), self.stops)[self._sent :]

    def _may_change(self, window: list[int]) -> bool:
        # One invalid byte turns a whole run of byte tokens into replacement characters.
        if _BYTE_TOKEN.fullmatch(self._last_name(window)):
            return True
        if not self._removes_spaces:
            return False
        end = decode_verbatim(self._tokenizer, window)[-_CLEANUP_REACH:]
        return " " in end or len(end) < _CLEANUP_REACH

    def _last_name(self, window: list[int]) -> str:
        """Return the last token that decoding does not skip, as the vocabulary spells it."""
        for token in reversed(window):
            name = str(self._tokenizer.convert_ids_to_tokens(token))
            if _BYTE_TOKEN.fullmatch(name) or decode_verbatim(self._tokenizer, [token]):
                return name
        return ""

    def _start_of_partial_stop(self, text: str) -> int:
        for index in range(len(text) if self.stops else 0):
            if any(stop.startswith(text[index:]) for stop in self.stops):
                return index
        return len(text)


def decode_verbatim(tokenizer: Any, tokens: list[int]) -> str:
    return str(
        tokenizer.decode(tokens, skip_special_tokens=True, clean_up_tokenization_spaces=False)
    )
