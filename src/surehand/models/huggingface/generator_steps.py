"""Connects `TextGenerator` and `TextToText` to continuous batching, stop strings and usage.

These are functions of a handler and not its methods, since new names might collide with a user's.
"""

from __future__ import annotations

import inspect
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, Callable

from surehand.core.pieces import Answered, Usage
from surehand.core.schema.signature import HOOKS, withheld_parameters, withhold_parameters
from surehand.models.base import is_built_in
from surehand.models.huggingface.decoding.answers import (
    ContinuedText,
    Generated,
    NewText,
    TokenizedPrompt,
    parses_replies,
    parses_reply_to,
    stops_of,
    with_limits,
)
from surehand.models.huggingface.decoding.backends import decoder_for, has_own_budget
from surehand.models.huggingface.decoding.decoder import Decoding
from surehand.models.huggingface.decoding.detokenizer import before_stop, check_stops
from surehand.models.huggingface.decoding.parameters import (
    check_generation_parameters,
    generate_settings,
)
from surehand.models.huggingface.decoding.replies import ReplyPieces, can_stream_replies
from surehand.models.huggingface.decoding.stepper import Generation, GenerationStepper

_NEWER_PARAMETERS = ("stop", "seed", "skip_special_tokens")


class TransformersStepper(GenerationStepper):
    def __init__(self, handler: Any, check: Callable[[TokenizedPrompt], None] | None) -> None:
        super().__init__(decoder_for(handler), has_own_budget(handler))
        self._check = check
        self._handler, self._text = handler, new_text_of(handler)
        can_stream = not parses_replies(handler.tokenizer) or can_stream_replies(handler.tokenizer)
        self.sends_pieces = can_stream and not handler._overrides("postprocess")

    def takes(self, parameters: Mapping[str, Any]) -> bool:
        beams = parameters.get("num_beams")
        beams = self._handler._beams(None) if beams is None else beams
        if beams != 1 or parameters.get("num_return_sequences", 1) != 1:
            return False
        try:
            settings = _settings(parameters)
        except Exception:
            return False  # `predict` refuses these parameters.
        return self.decoder.takes(settings)

    def start(self, value: TokenizedPrompt, parameters: Mapping[str, Any]) -> Generation | Answered:
        """A subclass's `preprocess` may add padding or beams, which `takes` could not see."""
        is_padded = not all(value.tokens.get("attention_mask", ()))
        needs_check = value.settings or self._handler._overrides("preprocess")
        settings = {**_settings(parameters), **dict(value.settings)}
        if not is_padded and (not needs_check or self.decoder.takes(settings)):
            return super().start(value, parameters)
        [answer] = self._handler.predict([value], **parameters)
        piece = self.piece_of(answer)
        if piece is None and self.sends_pieces:
            piece = self._handler.postprocess(answer)
        return Answered(piece or None, count_usage(self._handler, answer), answer)

    def describe(self, value: TokenizedPrompt, parameters: Mapping[str, Any]) -> Generation:
        stops, seed = check_stops(parameters.get("stop")), parameters.get("seed")
        check_generation_parameters(seed=seed)
        if self._check:
            self._check(value)
        new_tokens = self._handler._new_tokens(value, parameters.get("max_new_tokens"))
        settings = {**_settings(parameters), **dict(value.settings), "max_new_tokens": new_tokens}
        ids, tokenizer = value.tokens["input_ids"], self._handler.tokenizer
        is_parsed = self.sends_pieces and parses_reply_to(tokenizer, value)
        return Generation(
            Decoding(ids, settings, seed),
            self._text.detokenizer(value, stops),
            lambda sequence: with_limits(Generated(value, [sequence]), stops, new_tokens),
            ReplyPieces(tokenizer, ids, value.tools, bool(stops)) if is_parsed else None,
        )

    def piece_of(self, answer: Generated) -> str | None:
        if not self.sends_pieces or len(answer.sequences) != 1:
            return None
        if parses_reply_to(self._handler.tokenizer, answer.prompt):
            return None
        return before_stop(self._text.of(answer.prompt, answer.sequences[0]), stops_of(answer))


def _settings(parameters: Mapping[str, Any]) -> dict[str, Any]:
    names = ("repetition_penalty", "do_sample", "temperature", "top_k", "top_p")
    return generate_settings(1, **{name: parameters[name] for name in names if name in parameters})


def new_text_of(handler: Any) -> NewText:
    if handler.model.config.is_encoder_decoder:
        return NewText(handler.tokenizer)
    return ContinuedText(handler._pipeline)


def count_usage(handler: Any, result: Any) -> Usage | None:
    if not isinstance(result, Generated):  # A subclass's `predict` may return anything.
        return None
    text, prompt, stops = new_text_of(handler), result.prompt, stops_of(result)
    rows = [text.new_tokens(prompt, sequence) for sequence in result.sequences]
    first = text.of(prompt, result.sequences[0])
    saved = handler._saved.get("stop_strings") or ()
    stops += (saved,) if isinstance(saved, str) else tuple(saved)
    is_full = len(rows[0]) == getattr(result, "max_new_tokens", None)
    is_forced = is_full and handler.model.generation_config.forced_eos_token_id is not None
    has_ended = rows[0][-1] in handler._end_tokens and not is_forced
    reason = "stop" if has_ended or any(stop in first for stop in stops) else "length"
    return Usage(len(prompt.tokens["input_ids"]), sum(map(len, rows)), reason)


def keep_own_parameters(handler: Any) -> None:
    """Leave the newer parameters to a subclass whose own hooks take them."""
    own = [
        parameter
        for cls in type(handler).__mro__
        if not is_built_in(cls)
        for hook in HOOKS
        if hook in vars(cls)
        for parameter in inspect.signature(getattr(cls, hook)).parameters.values()
    ]
    taken = [
        name
        for name in _NEWER_PARAMETERS
        if any(each.name == name or each.kind is each.VAR_KEYWORD for each in own)
    ]
    withhold_parameters(handler, {*withheld_parameters(handler), *taken})


@contextmanager
def seeded(seed: int | None, device: str) -> Iterator[None]:
    """Seed torch's global generator, which `generate` uses, and restore it afterwards."""
    import torch

    if seed is None:
        yield
        return
    kind = torch.device(device).type
    with torch.random.fork_rng([] if kind == "cpu" else [device], device_type=kind):
        torch.manual_seed(seed)
        yield


def stopping_at(handler: Any, prompt: TokenizedPrompt, stops: tuple[str, ...]) -> dict[str, Any]:
    """Return the arguments that make `generate` end each of one prompt's rows at a stop string."""
    import torch
    from transformers import StoppingCriteriaList

    text = new_text_of(handler)

    def has_stopped(rows: Any, scores: Any, **_: Any) -> Any:
        texts = [text.of(prompt, row) for row in rows.tolist()]
        return torch.tensor([before_stop(each, stops) != each for each in texts]).to(rows.device)

    saved = getattr(handler.model.generate, "keywords", {}).get("stopping_criteria", ())
    return {"stopping_criteria": StoppingCriteriaList([*saved, has_stopped])}


def cut_at_stops(handler: Any, result: Generated, stops: tuple[str, ...]) -> Generated:
    """Drop the tokens after each row's stop string, such as the padding of a row that ended."""
    text = new_text_of(handler)

    def cut(sequence: list[int]) -> list[int]:
        reader, new = (
            text.detokenizer(result.prompt, stops),
            text.new_tokens(result.prompt, sequence),
        )
        for count, token in enumerate(new, 1):
            reader.add(token)
            if reader.has_stopped:
                return sequence[: len(sequence) - len(new) + count]
        return sequence

    return Generated(result.prompt, list(map(cut, result.sequences)))
