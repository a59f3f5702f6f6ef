"""Text generation and text-to-text, such as translation and summaries, with transformers."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any, ClassVar, TypedDict

from surehand.core.errors import InvalidInput, summarize
from surehand.models.huggingface.generation import Generated, Generator, Prompt
from surehand.models.huggingface.limits import CHARACTERS_PER_TOKEN, check_unicode, too_long
from surehand.models.huggingface.text import Tokens


class Message(TypedDict):
    role: str
    content: str


class GeneratedText(TypedDict):
    generated_text: str


class TextGenerator(Generator):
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

        # Its first and last steps are used: they know chat templates and how to read a reply.
        self._pipeline = TextGenerationPipeline(
            model=model, tokenizer=self.tokenizer, device=model.device
        )
        return model

    def preprocess(self, prompt: str | list[Message]) -> Prompt:
        longest = self.max_length - 1
        texts = [prompt] if isinstance(prompt, str) else [m["role"] + m["content"] for m in prompt]
        if len(texts) > longest or sum(map(len, texts)) > longest * CHARACTERS_PER_TOKEN:
            raise too_long("prompt", longest)
        for text in texts:
            check_unicode(text)
        source = prompt if isinstance(prompt, str) else self._chat(prompt)
        ids = self._prompt_ids(source)
        if len(ids) > longest:
            raise too_long("prompt", longest)
        return Prompt(self._readable({"input_ids": ids, "attention_mask": [1] * len(ids)}), source)

    def postprocess(self, result: Generated, return_full_text: bool = True) -> list[dict[str, Any]]:
        import torch
        from transformers.pipelines.text_generation import ReturnType

        kind = ReturnType.FULL_TEXT if return_full_text else ReturnType.NEW_TEXT
        prompt = {
            "prompt_text": result.prompt.source,
            "input_ids": torch.tensor([result.prompt.tokens["input_ids"]]),
        }
        outputs = ({**prompt, "generated_sequence": torch.tensor([[s]])} for s in result.sequences)
        return [self._pipeline.postprocess(output, return_type=kind)[0] for output in outputs]

    def _chat(self, messages: list[Message]) -> Any:
        from transformers.pipelines.text_generation import Chat

        if not self.tokenizer.chat_template:
            raise InvalidInput("this model has no chat template. Send its prompt as text")
        if not messages:
            raise InvalidInput("the chat has no messages")
        return Chat([Message(role=each["role"], content=each["content"]) for each in messages])

    def _prompt_ids(self, source: Any) -> list[int]:
        from jinja2 import TemplateError

        try:
            ids: list[int] = self._pipeline.preprocess(source)["input_ids"][0].tolist()
        except TemplateError as error:
            raise InvalidInput(f"the model refuses this chat: {summarize(error)}") from None
        return ids

    def _lengthen(self, tokens: Tokens, count: int) -> Tokens:
        """On the left, with its own token: transformers 4 penalises padding as a repetition."""
        ids = tokens["input_ids"]
        return {"input_ids": ids[:1] * count + ids, "attention_mask": [0] * count + [1] * len(ids)}

    def _room(self, prompt: Prompt) -> int:
        return self.max_length - len(prompt.tokens["input_ids"])


class TextToText(Generator):
    """Answers as transformers 4's text2text-generation pipeline does: `{"generated_text": ...}`.

    With a `num_return_sequences` over 1, an answer is a list of them.
    """

    examples: Sequence[Any] = ("The house is small, but the garden is large.",)
    _auto_class = "AutoModelForSeq2SeqLM"
    _option_types: ClassVar[dict[str, type]] = {**Generator._option_types, "prefix": str}
    _sees_padding = ("encoder_no_repeat_ngram_size", "encoder_repetition_penalty")

    def preprocess(self, text: str) -> Prompt:
        prefix = self.options.get("prefix", getattr(self.model.config, "prefix", None)) or ""
        return Prompt(self._tokenize(prefix + text), text)

    def postprocess(self, result: Generated) -> GeneratedText | list[GeneratedText]:
        texts = self.tokenizer.batch_decode(
            result.sequences, skip_special_tokens=True, clean_up_tokenization_spaces=False
        )
        answers = [GeneratedText(generated_text=text) for text in texts]
        return answers[0] if len(answers) == 1 else answers

    def _saved_length(self) -> int | None:
        length = self._saved.get("max_length")
        return length - 1 if length else None  # It counts the start token.

    def _room(self, prompt: Prompt) -> int:
        config = getattr(self.model.config, "decoder", self.model.config)
        positions = getattr(config, "max_position_embeddings", None)
        return int(positions - 1) if positions else self._new_tokens_limit
