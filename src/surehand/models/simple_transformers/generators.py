"""The handlers for SimpleTransformers' T5, Seq2Seq and language generation wrappers.

Decoding differs by model type, so these handlers call the wrapper itself. They pass a request's
parameters by swapping the wrapper's args for the length of the call.
"""

from __future__ import annotations

import copy
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Union

from surehand.core.engine.stepper import Stepper, stepper_of
from surehand.core.errors import InvalidInput, SetupError
from surehand.core.schema.signature import withhold_parameters
from surehand.models.base import check_range, in_groups
from surehand.models.huggingface.decoding.backends import remember_settings
from surehand.models.huggingface.decoding.detokenizer import before_stop, check_stops
from surehand.models.huggingface.decoding.parameters import (
    MAX_NEW_TOKENS,
    check_generation_parameters,
    check_sequences,
    is_greedy,
)
from surehand.models.huggingface.generator_steps import keep_own_parameters, seeded
from surehand.models.huggingface.generators import GeneratedText
from surehand.models.huggingface.text import count_tokens
from surehand.models.simple_transformers.generator_steps import COUNTS, WrapperStepper, can_step
from surehand.models.simple_transformers.wrapper import WrappedModel, check_not_blank

_MAX_PROMPT_TOKENS = 4096
_SINGLE_NETWORK_TYPES = ("bart", "marian", "mbart", "mbart50")


Generation = Union[GeneratedText, list[GeneratedText]]


@dataclass(frozen=True)
class WrapperPrompt:
    text: str
    length: int
    args: Any
    """The wrapper's args for this request. Every item of a chunk has equal args."""


class _WrappedGenerator(WrappedModel):
    _ignored_arg: ClassVar[str]
    """The parameter that this wrapper never passes to the network, so a request may not set it."""

    def preprocess(
        self,
        text: str,
        max_new_tokens: int | None = None,
        num_beams: int | None = None,
        num_return_sequences: int | None = None,
        do_sample: bool | None = None,
        temperature: float | None = None,
        top_k: int | None = None,
        top_p: float | None = None,
        repetition_penalty: float | None = None,
    ) -> WrapperPrompt:
        args = self._args_with(
            max_new_tokens=max_new_tokens,
            num_beams=num_beams,
            num_return_sequences=num_return_sequences,
            do_sample=do_sample,
            temperature=temperature,
            top_k=top_k,
            top_p=top_p,
            repetition_penalty=repetition_penalty,
        )
        return self._prompt(text, args, is_length_given=max_new_tokens is not None)

    def _prompt(self, text: str, args: Any, is_length_given: bool) -> WrapperPrompt:
        raise NotImplementedError

    def cost(self, prompt: WrapperPrompt) -> int:  # type: ignore[override]
        rows = max(prompt.args.num_beams, prompt.args.num_return_sequences)
        return int((prompt.length + prompt.args.max_length) * rows)

    def _args_with(self, **parameters: Any) -> Any:
        args = copy.copy(self.model.args)
        for name, value in parameters.items():
            if value is None:
                continue
            if name == self._ignored_arg:
                raise InvalidInput(f"{type(self.model).__name__} has no use for {name}")
            if name == "max_new_tokens":
                args.max_length = check_range(name, value, 1, MAX_NEW_TOKENS)
            elif name == "do_sample":
                args.do_sample = value
            else:
                vars(args).update(check_generation_parameters(**{name: value}))
        if is_greedy(parameters["temperature"]):
            args.do_sample, args.temperature = False, 1.0
        check_sequences(args.num_return_sequences, args.num_beams, args.do_sample)
        return args

    def _check_positions(self, needed: int) -> None:
        config = self.model.model.config
        maximum = getattr(getattr(config, "decoder", config), "max_position_embeddings", -1)
        if 0 < maximum < needed:
            raise InvalidInput(
                f"this needs {needed} tokens, new ones included, and the model holds {maximum}"
            )

    @contextmanager
    def _using(self, args: Any) -> Iterator[None]:
        own, self.model.args = self.model.args, args
        try:
            yield
        finally:
            self.model.args = own


def _listed(texts: list[str]) -> list[GeneratedText]:
    return [GeneratedText(generated_text=text) for text in texts]


def _answer(texts: str | list[str], stops: tuple[str, ...]) -> Generation:
    texts = [texts] if isinstance(texts, str) else texts
    answers = _listed([before_stop(text, stops) for text in texts] if stops else texts)
    return answers if len(answers) > 1 else answers[0]


class _WrappedTextToText(_WrappedGenerator):
    # Each decoding step reads all the weights to make a few tokens, so even a CPU gains from large
    # chunks.
    _cpu_budget = 4096
    _ignored_arg = "temperature"

    def _prompt(self, text: str, args: Any, is_length_given: bool) -> WrapperPrompt:
        return WrapperPrompt(self._clip(text), len(self._tokenize(text)["input_ids"]), args)

    def _adapt_to(self, wrapper: Any) -> None:
        super()._adapt_to(wrapper)
        remember_settings(self)
        if self._overrides("preprocess"):
            withhold_parameters(self, COUNTS)
        keep_own_parameters(self)

    def predict(
        self,
        batch: list[WrapperPrompt],
        num_beams: int | None = None,
        num_return_sequences: int | None = None,
        stop: str | list[str] | None = None,
        seed: int | None = None,
    ) -> list[Generation]:
        """The prompts carry their args. The two counts are here so that the stepper sees them."""
        stops = check_stops(stop)
        check_generation_parameters(seed=seed)
        seed = seed if batch[0].args.do_sample else None

        def run(group: list[WrapperPrompt]) -> list[Generation]:
            with seeded(seed, self.device):
                return [_answer(texts, stops) for texts in self.__generate(group)]

        # The rows of a batch share one random generator.
        return run(batch) if seed is None else in_groups(run, batch, range(len(batch)))

    def __generate(self, batch: list[WrapperPrompt]) -> Any:
        args = copy.copy(batch[0].args)
        args.max_seq_length = max(prompt.length for prompt in batch)
        # Texts run alone if special tokens are kept, since padding would show in the answers, or if
        # the model is quantised, since its layers use one scale for the whole batch.
        can_share = args.skip_special_tokens and not args.dynamic_quantize
        args.eval_batch_size = len(batch) if can_share else 1
        if args.dynamic_quantize:
            args.max_seq_length = self.max_length
        with self._using(args):
            return self.model.predict([each.text for each in batch])


@stepper_of.register(_WrappedTextToText)
def _stepper(handler: _WrappedTextToText) -> Stepper | None:
    return WrapperStepper(handler) if can_step(handler) else None


class SimpleT5(_WrappedTextToText):
    """A `T5Model`. An item is a text with its task's prefix. Answers `{"generated_text": ...}`."""

    examples: Sequence[Any] = ("summarize: Markets closed higher on Friday.",)
    _wrapper_class = "t5.T5Model"
    _head = "ForConditionalGeneration"


class SimpleSeq2Seq(_WrappedTextToText):
    """A `Seq2SeqModel`: BART, mBART, Marian or two encoders. Answers `{"generated_text": ...}`."""

    examples: Sequence[Any] = ("Markets closed higher on Friday.",)
    _wrapper_class = "seq2seq.Seq2SeqModel"

    def _build(self, cls: Any, model_dir: Path, model_type: str, args: dict[str, Any]) -> Any:
        if model_type in _SINGLE_NETWORK_TYPES:
            kind = {"encoder_decoder_type": model_type}
        else:
            # For example, "roberta-bert".
            kind = {"encoder_type": model_type.removesuffix("-bert")}
        args = {**args, "model_type": model_type}
        return cls(**kind, encoder_decoder_name=str(model_dir), args=args, use_cuda=False)

    def _prompt(self, text: str, args: Any, is_length_given: bool) -> WrapperPrompt:
        if is_length_given and not args.model_type.startswith("mbart"):
            args.max_length += 1  # For these types, max_length includes the start token.
        self._check_positions(args.max_length)
        self._tokenize(text)  # This refuses a text that the network cannot read.
        # The wrapper gives the network no mask, so padding is part of the input and must stay.
        return WrapperPrompt(self._clip(text), self.max_length, args)


class SimpleGenerator(_WrappedGenerator):
    """A `LanguageGenerationModel`. Answers `[{"generated_text": ...}]`, the prompt included.

    It samples unless `do_sample` is false, as the wrapper does.
    """

    max_batch_size = 1  # The wrapper takes one prompt at a time, so a larger chunk gains nothing.
    examples: Sequence[Any] = ("Once upon a time",)
    _wrapper_class = "language_generation.LanguageGenerationModel"
    _transformers5_stand_in = "TextGenerator"
    _ignored_arg = "num_beams"

    def _model_type(self, model_dir: Path, saved: dict[str, Any]) -> str:
        model_type = super()._model_type(model_dir, saved)
        return "openai-gpt" if model_type == "openaigpt" else model_type

    def _check_folder(self, model_dir: Path, model_type: str) -> None:
        if model_type == "xlm":
            raise SetupError("For XLM the library asks for a language at the terminal.")

    def _adapt_to(self, wrapper: Any) -> None:
        """Skip the check of `max_seq_length`, which this wrapper does not use."""

    def _suit_chunks_to(self, device: str) -> None:
        """Keep chunks of one item on every device."""

    def _prompt(self, text: str, args: Any, is_length_given: bool) -> WrapperPrompt:
        length = count_tokens(self.tokenizer, check_not_blank(text), _MAX_PROMPT_TOKENS, "prompt")
        self._check_ids(self.tokenizer.encode(text, add_special_tokens=False, verbose=False))
        self._check_positions(length + args.max_length)
        return WrapperPrompt(text, length, args)

    def predict(self, batch: list[WrapperPrompt]) -> list[list[GeneratedText]]:
        with self._using(copy.copy(batch[0].args)):
            return [_listed(self.model.generate(each.text, verbose=False)) for each in batch]
