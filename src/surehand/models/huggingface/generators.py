"""The handlers for text generation, and for text-to-text tasks such as translation."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, ClassVar, TypedDict

from surehand.core.engine.stepper import Stepper, stepper_of, usage_of
from surehand.core.errors import InvalidInput, SetupError
from surehand.core.pieces import Usage
from surehand.core.schema.signature import withhold_parameters
from surehand.core.tasks import Task, serves, unfit_tasks
from surehand.models.base import check_range, in_groups
from surehand.models.huggingface import generator_steps as steps
from surehand.models.huggingface.chats import Message, chat_prompt
from surehand.models.huggingface.decoding.answers import (
    ContinuedText,
    Generated,
    TokenizedPrompt,
    parses_replies,
    stops_of,
    with_limits,
)
from surehand.models.huggingface.decoding.backends import remember_settings
from surehand.models.huggingface.decoding.detokenizer import before_stop, check_stops
from surehand.models.huggingface.decoding.parameters import (
    MAX_NEW_TOKENS,
    MAX_SEQUENCES,
    check_generation_parameters,
    generate_settings,
)
from surehand.models.huggingface.generator_speed import has_own_predict, speed_up_generator
from surehand.models.huggingface.languages import LANGUAGE_PARAMETERS, Languages
from surehand.models.huggingface.text import (
    CHARACTERS_PER_TOKEN,
    BatchedModel,
    Tokens,
    check_unicode,
    too_long,
)

_DEFAULT_NEW_TOKENS = 256  # This is the pipelines' default.


def apply_stop_strings(model: Any, tokenizer: Any) -> None:
    """Make `generate` honour the saved stop strings. By itself, it lacks the tokenizer."""
    config = getattr(model, "generation_config", None)
    if getattr(config, "token_healing", None):
        raise SetupError(
            "generation_config.json sets token_healing, which rewrites the prompt, so that the new "
            "text cannot be told from it. Remove that setting."
        )
    stops = getattr(config, "stop_strings", None)
    if stops is not None:
        from transformers import StoppingCriteriaList, StopStringCriteria

        # With `tokenizer=`, each call would read the vocabulary again, and transformers 4 would
        # pass the tokenizer on to the network.
        criteria = StoppingCriteriaList([StopStringCriteria(tokenizer, stops)] if stops else [])
        model.generate = partial(model.generate, stop_strings=None, stopping_criteria=criteria)


class _GenerativeModel(BatchedModel):
    """Runs `generate` on a chunk, so that each prompt gets the answer that it would get alone."""

    _option_types: ClassVar[dict[str, type]] = {
        **BatchedModel._option_types,
        "max_new_tokens_limit": int,
    }
    # Each decoding step reads all the weights to make one token for each row, so even a CPU gains
    # from many rows.
    _cpu_budget = 4096
    _gpu_budget = 32_768
    _sees_padding: ClassVar[tuple[str, ...]]
    """The generation settings that ignore the attention mask, and so count padding as text."""

    def load(self, model_dir: Path, device: str) -> Any:
        model = super().load(model_dir, device)
        self._new_tokens_limit: int = self.options.get("max_new_tokens_limit", MAX_NEW_TOKENS)
        if self._new_tokens_limit < 1:
            raise SetupError("handler: max_new_tokens_limit must be 1 or more.")
        apply_stop_strings(model, self.tokenizer)
        remember_settings(self)
        self._saved: dict[str, Any] = model.generation_config.to_diff_dict()
        ends = model.generation_config.eos_token_id
        self._end_tokens = [] if ends is None else [ends] if isinstance(ends, int) else list(ends)
        return model

    def _speed_up(self, network: Any) -> None:
        speed_up_generator(self, network)

    def cost(  # type: ignore[override]
        self,
        prompt: TokenizedPrompt,
        max_new_tokens: int | None = None,
        num_beams: int | None = None,
        num_return_sequences: int = 1,
    ) -> int:
        check_range("num_return_sequences", num_return_sequences, 1, MAX_SEQUENCES)
        rows = max(self._beams(num_beams), num_return_sequences)
        return rows * (len(prompt.tokens["input_ids"]) + self._new_tokens(prompt, max_new_tokens))

    def predict(
        self,
        prompts: list[TokenizedPrompt],
        max_new_tokens: int | None = None,
        num_beams: int | None = None,
        num_return_sequences: int = 1,
        repetition_penalty: float | None = None,
        do_sample: bool = False,
        temperature: float | None = None,
        top_k: int | None = None,
        top_p: float | None = None,
        stop: str | list[str] | None = None,
        seed: int | None = None,
    ) -> list[Generated]:
        settings = generate_settings(
            self._beams(num_beams),
            num_return_sequences,
            repetition_penalty,
            do_sample,
            temperature,
            top_k,
            top_p,
        )
        stops = check_stops(stop)
        check_generation_parameters(seed=seed)
        seed = seed if settings["do_sample"] else None

        def run(group: list[TokenizedPrompt]) -> list[Generated]:
            new_tokens = self._new_tokens(group[0], max_new_tokens)
            own = dict(group[0].settings, max_new_tokens=new_tokens)
            ending = steps.stopping_at(self, group[0], stops) if stops else {}
            with steps.seeded(seed, self.device):
                results = self._answer(group, {**settings, **own, **ending})
            if stops:
                results = [steps.cut_at_stops(self, each, stops) for each in results]
            return [with_limits(each, stops, new_tokens) for each in results]

        # A stop string could match the padding, and a row that it ends has no end token to cut at.
        # The rows of a batch share one random generator.
        if stops or seed is not None or self._saved.get("stop_strings"):
            return in_groups(run, prompts, range(len(prompts)))
        keys = [self._key(prompt, max_new_tokens, settings) for prompt in prompts]
        return in_groups(run, prompts, self._keys(keys))

    def _key(
        self, prompt: TokenizedPrompt, wanted: int | None, settings: dict[str, Any]
    ) -> Hashable:
        """Return a key that is equal for the prompts that may share a call of `generate`."""
        in_force = {**self._saved, **settings}
        # "longrope" changes every position's encoding once the longest row passes a threshold.
        needs_equal_lengths = any(in_force.get(name) for name in self._sees_padding) or (
            "longrope" in str(getattr(self.model.config, "rope_scaling", None))
        )
        length = len(prompt.tokens["input_ids"]) if needs_equal_lengths else None
        return self._new_tokens(prompt, wanted), length, prompt.settings

    def _beams(self, wanted: int | None) -> int:
        if wanted is None:
            return int(self._saved.get("num_beams") or 1)
        return check_range("num_beams", wanted, 1, MAX_SEQUENCES)

    def _new_tokens(self, prompt: TokenizedPrompt, wanted: int | None) -> int:
        if wanted is None:
            default = (
                self._saved.get("max_new_tokens") or self._saved_length() or _DEFAULT_NEW_TOKENS
            )
            wanted = min(default, self._new_tokens_limit)
        if wanted > self._new_tokens_limit:
            raise InvalidInput(
                f"max_new_tokens must be from 1 to {self._new_tokens_limit:,}, and so must "
                "OpenAI's max_tokens. Ask for fewer, or raise the handler's option "
                "max_new_tokens_limit"
            )
        return min(
            check_range("max_new_tokens", wanted, 1, self._new_tokens_limit), self._room(prompt)
        )

    def _saved_length(self) -> int | None:
        """Return the number of new tokens that the model's saved `max_length` implies, if any."""
        return None

    def _room(self, prompt: TokenizedPrompt) -> int:
        """Return how many new tokens the model has positions for after this prompt."""
        raise NotImplementedError

    def _answer(self, prompts: list[TokenizedPrompt], settings: dict[str, Any]) -> list[Generated]:
        batch = [prompt.tokens for prompt in prompts]
        rows = self._generate(batch, **settings).sequences.tolist()
        # In each row, the new tokens follow the padded prompt or the decoder's start token.
        is_decoder = not self.model.config.is_encoder_decoder
        lengths = [len(tokens["input_ids"]) if is_decoder else 1 for tokens in batch]
        start, count = max(lengths), settings["num_return_sequences"]
        return [
            Generated(
                prompt,
                [
                    row[start - length : start] + self._up_to_end(row[start:])
                    for row in rows[index * count : (index + 1) * count]
                ],
            )
            for index, (prompt, length) in enumerate(zip(prompts, lengths))
        ]

    def _up_to_end(self, tokens: list[int]) -> list[int]:
        ends = (index + 1 for index, token in enumerate(tokens) if token in self._end_tokens)
        # Beam search pads with -1 if the model has no end token.
        return [token for token in tokens[: next(ends, None)] if token >= 0]

    def _generate(self, batch: list[Tokens], **settings: Any) -> Any:
        inputs = self._pad(batch)
        return self.model.generate(
            input_ids=inputs["input_ids"],
            attention_mask=inputs.get("attention_mask"),
            pad_token_id=self._saved.get("pad_token_id", next(iter(self._end_tokens), 0)),
            # Otherwise transformers warns about the saved max_length on every call.
            max_length=None,
            return_dict_in_generate=True,
            **settings,
        )

    def _logits(self, batch: list[Tokens]) -> Any:
        """Return two steps' logits for the padding test. Only the second step uses the cache."""
        import torch

        greedy = {"do_sample": False, "num_beams": 1, "num_return_sequences": 1, "min_length": 0}
        output = self._generate(batch, max_new_tokens=2, output_logits=True, **greedy)
        return torch.stack(output.logits, 1).float().cpu()


class Continuation(TypedDict):
    generated_text: Any
    """A text, or the messages of a chat."""


class GeneratedText(TypedDict):
    generated_text: str


@serves("chat", "completions")
class TextGenerator(_GenerativeModel):
    """Continues a text or a chat, and answers as the text-generation pipeline does.

    An answer is `[{"generated_text": ...}]`. Decoding is greedy unless a request asks to sample.
    """

    examples: Sequence[Any] = ("Once upon a time",)
    _auto_class = "AutoModelForCausalLM"
    _sees_padding = (
        *("min_length", "no_repeat_ngram_size", "encoder_no_repeat_ngram_size"),
        *("bad_words_ids", "sequence_bias", "forced_bos_token_id"),
    )

    def load(self, model_dir: Path, device: str) -> Any:
        model = super().load(model_dir, device)
        from transformers import TextGenerationPipeline

        # Only the pipeline's preprocess and postprocess are used. They apply the chat template and
        # decode the reply.
        self._pipeline = TextGenerationPipeline(
            model=model, tokenizer=self.tokenizer, device=model.device
        )
        unused = [] if parses_replies(self.tokenizer) else ["skip_special_tokens"]
        if not self.tokenizer.chat_template and not self._overrides("load"):
            unused.append("tools")
        withhold_parameters(self, unused)
        steps.keep_own_parameters(self)
        return model

    def preprocess(
        self, prompt: str | list[Message], tools: list[dict[str, Any]] | None = None
    ) -> TokenizedPrompt:
        longest = self.max_length - 1
        if not isinstance(prompt, str):
            source, ids = chat_prompt(self._pipeline, prompt, tools, longest)
        elif tools:
            raise InvalidInput('tools need a chat. Send [{"role": "user", "content": ...}]')
        elif len(prompt) > longest * CHARACTERS_PER_TOKEN:
            raise too_long("prompt", longest)
        else:
            source = check_unicode(prompt)
            ids = self._pipeline.preprocess(source)["input_ids"][0].tolist()
        if len(ids) > longest:
            raise too_long("prompt", longest)
        tokens = self._readable({"input_ids": ids, "attention_mask": [1] * len(ids)})
        return TokenizedPrompt(tokens, source, tools=tools)

    def postprocess(
        self, result: Generated, return_full_text: bool = True, skip_special_tokens: bool = False
    ) -> list[Continuation]:
        text, stops = ContinuedText(self._pipeline), stops_of(result)
        return [
            text.answer(result.prompt, s, stops, return_full_text, skip_special_tokens)
            for s in result.sequences
        ]

    def _lengthen(self, tokens: Tokens, count: int) -> Tokens:
        """Pad on the left with the first token, since transformers 4 penalises pad tokens."""
        ids = tokens["input_ids"]
        return {"input_ids": ids[:1] * count + ids, "attention_mask": [0] * count + [1] * len(ids)}

    def _room(self, prompt: TokenizedPrompt) -> int:
        return self.max_length - len(prompt.tokens["input_ids"])


@serves("completions")
class TextToText(_GenerativeModel):
    """Answers as transformers 4's text2text-generation pipeline does: `{"generated_text": ...}`.

    With a `num_return_sequences` over 1, an answer is a list of them.
    """

    examples: Sequence[Any] = ("The house is small, but the garden is large.",)
    _auto_class = "AutoModelForSeq2SeqLM"
    _option_types: ClassVar[dict[str, type]] = {
        **_GenerativeModel._option_types,
        **dict.fromkeys(("prefix", *LANGUAGE_PARAMETERS), str),
    }
    _sees_padding = ("encoder_no_repeat_ngram_size", "encoder_repetition_penalty")

    def load(self, model_dir: Path, device: str) -> Any:
        model = super().load(model_dir, device)
        self.__languages = languages = Languages(self.tokenizer, model.generation_config)
        unused = [name for name, codes in languages.codes.items() if not codes]
        withhold_parameters(self, unused)
        steps.keep_own_parameters(self)
        for name in unused:
            if name in self.options and type(self) is TextToText:
                raise SetupError(
                    f"handler: this model has no language codes for {name}. Remove that option. "
                    "A model such as T5 takes its languages in the prefix option."
                )
        try:
            languages.check(self.options)
        except InvalidInput as error:
            raise SetupError(f"handler: {error}") from None
        has_target = not languages.lacks_target or languages.settings(self.options.get("tgt_lang"))
        if not has_target and not self._overrides("examples"):
            self.examples = ()  # Without parameters, they would be refused.
        return model

    def preprocess(
        self, text: str, src_lang: str | None = None, tgt_lang: str | None = None
    ) -> TokenizedPrompt:
        languages, default = self.__languages, self.options.get("tgt_lang")
        languages.check({"src_lang": src_lang, "tgt_lang": tgt_lang})
        prefix = self.options.get("prefix", getattr(self.model.config, "prefix", None)) or ""
        with languages.reading(src_lang or self.options.get("src_lang")):
            tokens = self._tokenize(languages.marked(prefix + text, tgt_lang, default))
        return TokenizedPrompt(tokens, text, languages.settings(tgt_lang or default))

    def postprocess(self, result: Generated) -> GeneratedText | list[GeneratedText]:
        texts = self.tokenizer.batch_decode(
            result.sequences, skip_special_tokens=True, clean_up_tokenization_spaces=False
        )
        answers = [
            GeneratedText(generated_text=before_stop(text, stops_of(result))) for text in texts
        ]
        return answers[0] if len(answers) == 1 else answers

    def _answer(self, prompts: list[TokenizedPrompt], settings: dict[str, Any]) -> list[Generated]:
        self.__check_target(prompts[0])
        return super()._answer(prompts, settings)

    def __check_target(self, prompt: TokenizedPrompt) -> None:
        # This is checked last, since a subclass may set the language in the generation config.
        if not prompt.settings and self.__languages.lacks_target:
            raise self.__languages.no_target()

    def _saved_length(self) -> int | None:
        length = self._saved.get("max_length")
        return length - 1 if length else None  # max_length includes the start token.

    def _room(self, prompt: TokenizedPrompt) -> int:
        config = getattr(self.model.config, "decoder", self.model.config)
        positions = getattr(config, "max_position_embeddings", None)
        return int(positions - 1) if positions else self._new_tokens_limit


@unfit_tasks.register(TextGenerator)
def _unfit(handler: TextGenerator) -> list[Task]:
    if handler._overrides("postprocess"):  # Its text may include the prompt, or be no reply.
        return ["chat", "completions"]
    return [] if getattr(getattr(handler, "tokenizer", None), "chat_template", None) else ["chat"]


@stepper_of.register(_GenerativeModel)
def _stepper(handler: _GenerativeModel) -> Stepper | None:
    if has_own_predict(handler):
        return None
    return steps.TransformersStepper(handler, getattr(handler, "_TextToText__check_target", None))


@usage_of.register(_GenerativeModel)
def _usage(handler: _GenerativeModel, value: Any, answer: Any) -> Usage | None:
    return steps.count_usage(handler, answer)
