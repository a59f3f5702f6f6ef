"""The readers that validate each kind of item for AnyPipeline, and work out its cost.

Where a pipeline expects an image or audio, it opens a string as a path or a URL. So the readers
decode every image and audio file before the pipeline sees it.
"""

from __future__ import annotations

import copy
from collections.abc import Mapping
from typing import Any, NamedTuple, TypedDict

from surehand.core.errors import InvalidInput, quote
from surehand.core.schema.raw import LooseText
from surehand.core.schema.scalars import validate_bytes, validate_text
from surehand.core.schema.validators import validator_for
from surehand.models.audio import example_wav, read_audio
from surehand.models.base import check_range
from surehand.models.huggingface.image_inputs import match_channels, read_rgb_image
from surehand.models.huggingface.positions import token_limit
from surehand.models.huggingface.text import (
    CHARACTERS_PER_TOKEN,
    check_unicode,
    count_tokens,
    too_long,
)
from surehand.models.images import example_image

# Costs are in tokens. For images and audio, these estimate the tokens that a transformer makes.
_IMAGE_TOKENS = 256
_PIXELS_PER_TOKEN = 256
_AUDIO_TOKENS_PER_SECOND = 50
_MAX_AUDIO_SECONDS = 60
_MAX_MAPPED_PIXELS = 1920 * 1200
_MAX_MASKS = 32
_MAX_TARGETS = 100
_MAX_CELLS = 10_000
_MAX_DOCUMENT_WORDS = 5_000
_MAX_WORD_CHARACTERS = 1_000
_EXAMPLE = "The film was good."


class PipelineInput(NamedTuple):
    """One item, as the arguments of a call of the pipeline."""

    argument: Any
    keywords: Mapping[str, Any]
    cost: float


class ItemReader:
    """The base reader. It passes an item on unchanged, for a handler with its own `preprocess`."""

    keys: tuple[str, ...] = ()
    """The keys that it reads, if an item is an object."""

    def __init__(self, pipeline: Any, options: Mapping[str, Any]) -> None:
        self._pipeline = pipeline
        self._options = options
        self.tokenizer = pipeline.tokenizer
        if self.tokenizer is not None:
            # Pipelines truncate to this length, which many tokenizers leave unset.
            self.tokenizer.model_max_length = token_limit(pipeline.model, self.tokenizer)
        for owner in (pipeline, pipeline.processor):
            if getattr(owner, "image_processor", None) is not None:
                owner.image_processor = match_channels(owner.image_processor, pipeline.model.config)

    def unused_parameters(self) -> set[str]:
        """Return the task's parameters that this model has no use for."""
        return set()

    def check(self, given: dict[str, Any]) -> None:
        """Refuse a request's parameters if this model cannot honour their values."""

    def read(self, item: Any) -> PipelineInput:
        return PipelineInput(item, {}, 1)

    def run(self, call: PipelineInput, parameters: dict[str, Any]) -> Any:
        # Copy the parameters, because some pipelines change their generate_kwargs.
        return self._pipeline(call.argument, **{**call.keywords, **copy.deepcopy(parameters)})

    def examples(self) -> list[Any]:
        return []

    def count(self, text: str, what: str = "text") -> int:
        """Count a text's tokens, and refuse it if it is empty or too long for the model."""
        room = self.tokenizer.model_max_length - self.tokenizer.num_special_tokens_to_add(pair=True)
        count = count_tokens(self.tokenizer, text, room - 1, what)
        if not count:
            raise InvalidInput(f"the {what} is empty")
        return count


class TextReader(ItemReader):
    def read(self, item: Any) -> PipelineInput:
        text = validate_text(item)
        return PipelineInput(text, {}, self.count(text))

    def examples(self) -> list[Any]:
        return [_EXAMPLE]


class TruncatedTextReader(TextReader):
    def read(self, item: Any) -> PipelineInput:
        limit = self.tokenizer.model_max_length
        text = check_unicode(validate_text(item)[: limit * CHARACTERS_PER_TOKEN])
        tokens = self.tokenizer(text, add_special_tokens=False, truncation=True)["input_ids"]
        if not tokens:
            raise InvalidInput("the text is empty")
        return PipelineInput(text, {}, len(tokens))


class EntityTextReader(TruncatedTextReader):
    def check(self, given: dict[str, Any]) -> None:
        strategy = given.get("aggregation_strategy", "none")
        if strategy not in ("none", "simple") and not self.tokenizer.is_fast:
            raise InvalidInput(
                f'aggregation_strategy "{strategy}" needs a fast tokenizer, which this model lacks'
            )


class MaskedTextReader(TextReader):
    def check(self, given: dict[str, Any]) -> None:
        if "targets" not in given:
            return
        check_range("the number of targets", len(given["targets"]), 1, _MAX_TARGETS)
        words = self.tokenizer.get_vocab()
        for target in given["targets"]:
            _check_short(target, "a target")
            tokens = [target] if target in words else self.tokenizer.tokenize(target)
            # The pipeline would score the first piece, or the unknown token, in its place.
            if len(tokens) != 1 or tokens[0] == self.tokenizer.unk_token:
                raise InvalidInput(
                    f"the target {quote(target)} is not one token of the model's vocabulary"
                )

    def read(self, item: Any) -> PipelineInput:
        call, mask = super().read(item), self.tokenizer.mask_token
        check_range(f"the number of {mask} in the text", call.argument.count(mask), 1, _MAX_MASKS)
        return call

    def examples(self) -> list[Any]:
        return [f"The film was {self.tokenizer.mask_token}."]


def _image_cost(image: Any) -> float:
    """Charge by size: a queued image is held at full size, and cost limits how many are queued."""
    return float(max(_IMAGE_TOKENS, image.width * image.height / _PIXELS_PER_TOKEN))


class ImageReader(ItemReader):
    def read(self, item: Any) -> PipelineInput:
        image = read_rgb_image(validate_bytes(item))
        return PipelineInput(image, {}, _image_cost(image))

    def examples(self) -> list[Any]:
        return [example_image()]


class ImageFeatureReader(ImageReader):
    def run(self, call: PipelineInput, parameters: dict[str, Any]) -> Any:
        try:
            return super().run(call, parameters)
        except ValueError as error:
            # Only a pass through the model shows whether it has this output.
            if parameters.get("pool") and "pooled output" in str(error):
                raise InvalidInput("this model has no pooled output. Leave out pool") from None
            raise


class SmallImageReader(ImageReader):
    """Limits the image's size, for tasks that compute one or more numbers for every pixel."""

    def read(self, item: Any) -> PipelineInput:
        call = super().read(item)
        width, height = call.argument.size
        check_range("the image's number of pixels", width * height, 1, _MAX_MAPPED_PIXELS)
        return call


class SegmentationReader(SmallImageReader):
    def check(self, given: dict[str, Any]) -> None:
        subtask, processor = given.get("subtask"), self._pipeline.image_processor
        if subtask and not hasattr(processor, f"post_process_{subtask}_segmentation"):
            raise InvalidInput(f"this model does not do {subtask} segmentation")


class AudioReader(ItemReader):
    def read(self, item: Any) -> PipelineInput:
        rate = self._pipeline.feature_extractor.sampling_rate
        longest = self._options.get("max_audio_seconds", _MAX_AUDIO_SECONDS)
        samples = read_audio(validate_bytes(item), rate, longest)
        return PipelineInput(samples, {}, len(samples) / rate * _AUDIO_TOKENS_PER_SECOND)

    def examples(self) -> list[Any]:
        return [example_wav()]


class _ImageAndText(TypedDict):
    image: bytes
    text: str


class ImageAndTextReader(ItemReader):
    keys = ("image", "text")
    _fields = staticmethod(validator_for(_ImageAndText, globals()))

    def read(self, item: Any) -> PipelineInput:
        if not isinstance(item, dict) or "image" not in item:
            item = {"image": item}
        # Beside any other key, the text is required, as that key may be meant as the text.
        fields = self._fields({**item, "text": ""} if len(item) == 1 else item)
        image, text = read_rgb_image(fields["image"]), fields["text"]
        cost = _image_cost(image) + (self.count(text) if text else 0)
        greedy = {"generate_kwargs": {"do_sample": False}}
        if not getattr(self._pipeline.processor, "chat_template", None):
            return PipelineInput(image, {"text": text, **greedy}, cost)
        placeholder = getattr(self._pipeline.processor, "image_token", None)
        if placeholder and str(placeholder) in text:
            raise InvalidInput(f"the text may not hold {placeholder}, which stands for the image")
        content = [{"type": "image", "image": image}, {"type": "text", "text": text}]
        chat = [{"role": "user", "content": content}]
        return PipelineInput(None, {"text": chat, "return_full_text": False, **greedy}, cost)

    def run(self, call: PipelineInput, parameters: dict[str, Any]) -> Any:
        """Give only the text as `input_text`. The pipeline would echo the chat with its image."""
        prompt = call.keywords.get("text")
        text = prompt[0]["content"][-1]["text"] if isinstance(prompt, list) else prompt
        return [{**answer, "input_text": text} for answer in super().run(call, parameters)]

    def examples(self) -> list[Any]:
        return [example_image()]


class _Page(TypedDict):
    question: str
    word_boxes: list[tuple[str, tuple[int, int, int, int]]]


class DocumentReader(ItemReader):
    """Takes the words and their boxes from the request, so that the pipeline needs no Tesseract."""

    keys = ("question", "word_boxes", "image")
    _fields = staticmethod(validator_for(_Page, globals()))

    def read(self, item: Any) -> PipelineInput:
        if isinstance(item, dict) and isinstance(item.get("word_boxes"), str):
            item = {**item, "word_boxes": LooseText(item["word_boxes"])}  # A form sends it as JSON.
        fields = self._fields(item)
        if "image" not in fields and self._pipeline.image_processor is not None:
            raise InvalidInput('the key "image" is missing')
        words = fields["word_boxes"]
        check_range("the number of words", len(words), 1, _MAX_DOCUMENT_WORDS)
        for word, box in words:
            _check_short(word, "a word")
            for coordinate in box:
                check_range("a box's coordinates", coordinate, 0, 1000)
        # The question is repeated in each window, and half of a window is overlap.
        longest = self.tokenizer.model_max_length // 4
        count_tokens(self.tokenizer, fields["question"], longest, "question")
        image = read_rgb_image(validate_bytes(fields["image"])) if "image" in fields else None
        page = {
            "image": image,
            "question": fields["question"],
            "word_boxes": [(word, list(box)) for word, box in words],
        }
        return PipelineInput(page, {}, len(words) + (0 if image is None else _image_cost(image)))

    def examples(self) -> list[Any]:
        words = [["good", [0, 0, 90, 20]], ["film", [100, 0, 190, 20]]]
        image = {} if self._pipeline.image_processor is None else {"image": example_image()}
        return [{**image, "question": "What?", "word_boxes": words}]


class _TableQuery(TypedDict):
    query: str
    table: dict[str, list[str]]


class TableReader(ItemReader):
    keys = ("query", "table")
    _fields = staticmethod(validator_for(_TableQuery, globals()))

    def read(self, item: Any) -> PipelineInput:
        fields = self._fields(item)
        query, table = fields["query"], fields["table"]
        if len({len(column) for column in table.values()}) != 1:
            raise InvalidInput("the table needs columns, all of one length")
        cells = [cell for column in table.values() for cell in column]
        check_range("the number of cells", len(cells), 1, _MAX_CELLS)
        for text in (*table, *cells):
            _check_short(text, "a cell")
        if not query.strip():
            raise InvalidInput("the query is empty")
        _check_short(query, "the query")
        # A longer query would leave no room for the table's rows.
        longest = self.tokenizer.model_max_length // 2
        if len(self.tokenizer.tokenize(query)) > longest:
            raise too_long("query", longest)
        return PipelineInput({"query": query, "table": table}, {}, len(cells))

    def examples(self) -> list[Any]:
        return [{"query": "Which film?", "table": {"film": ["good", "bad"]}}]


def _check_short(text: str, what: str) -> None:
    check_range(f"the length of {what}", len(check_unicode(text)), 0, _MAX_WORD_CHARACTERS)
