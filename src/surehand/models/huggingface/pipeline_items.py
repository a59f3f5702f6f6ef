"""The kinds of item that pipelines take.

A pipeline opens a string as a path or URL wherever it expects an image or a sound, so each of
those is decoded here first.
"""

from __future__ import annotations

import copy
from collections.abc import Mapping
from typing import Any, NamedTuple, TypedDict

from surehand.core.errors import InvalidInput
from surehand.core.schema.scalars import validate_bytes, validate_text
from surehand.core.schema.validators import validator_for
from surehand.models.huggingface.audio import example_wav, read_wav
from surehand.models.huggingface.limits import (
    CHARACTERS_PER_TOKEN,
    check_unicode,
    count_tokens,
    token_limit,
    too_long,
    within,
)
from surehand.models.huggingface.pictures import example_picture, read_picture

# Costs are in tokens, or roughly what a transformer would make of the item.
_PICTURE_TOKENS = 256
_PIXELS_A_TOKEN = 256
_AUDIO_TOKENS_A_SECOND = 50
_MAX_AUDIO_SECONDS = 60
_MAX_MAPPED_PIXELS = 1920 * 1200
_MAX_MASKS = 32
_MAX_CELLS = 10_000
_MAX_DOCUMENT_WORDS = 5_000
_MAX_WORD_CHARACTERS = 1_000
_EXAMPLE = "The film was good."


class Call(NamedTuple):
    """One item, as the arguments of a pipeline."""

    argument: Any
    keywords: Mapping[str, Any]
    cost: float


class Kind:
    """Passes an item on as it is, for a subclass of the handler that has prepared it."""

    def __init__(self, pipeline: Any, options: Mapping[str, Any]) -> None:
        self._pipeline = pipeline
        self._options = options
        self.tokenizer = pipeline.tokenizer
        if self.tokenizer is not None:
            # Pipelines truncate to this, which many tokenizers leave unset.
            self.tokenizer.model_max_length = token_limit(pipeline.model, self.tokenizer)

    def read(self, item: Any) -> Call:
        return Call(item, {}, 1)

    def run(self, call: Call, parameters: dict[str, Any]) -> Any:
        # A copy, as some pipelines write into their generate_kwargs.
        return self._pipeline(call.argument, **{**call.keywords, **copy.deepcopy(parameters)})

    def examples(self) -> list[Any]:
        return []

    def count(self, text: str, what: str = "text") -> int:
        """Refuses a text that is empty or that the model has no room for."""
        room = self.tokenizer.model_max_length - self.tokenizer.num_special_tokens_to_add(pair=True)
        count = count_tokens(self.tokenizer, text, room - 1, what)
        if not count:
            raise InvalidInput(f"the {what} is empty")
        return count


class Text(Kind):
    def read(self, item: Any) -> Call:
        text = validate_text(item)
        return Call(text, {}, self.count(text))

    def examples(self) -> list[Any]:
        return [_EXAMPLE]


class TruncatedText(Text):
    def read(self, item: Any) -> Call:
        limit = self.tokenizer.model_max_length
        text = check_unicode(validate_text(item)[: limit * CHARACTERS_PER_TOKEN])
        tokens = self.tokenizer(text, add_special_tokens=False, truncation=True)["input_ids"]
        if not tokens:
            raise InvalidInput("the text is empty")
        return Call(text, {}, len(tokens))


class MaskedText(Text):
    def read(self, item: Any) -> Call:
        call, mask = super().read(item), self.tokenizer.mask_token
        within(f"the number of {mask} in the text", call.argument.count(mask), 1, _MAX_MASKS)
        return call

    def examples(self) -> list[Any]:
        return [f"The film was {self.tokenizer.mask_token}."]


def _picture_cost(image: Any) -> float:
    """It waits at its full size, and cost is what bounds how many items wait."""
    return float(max(_PICTURE_TOKENS, image.width * image.height / _PIXELS_A_TOKEN))


class Picture(Kind):
    def read(self, item: Any) -> Call:
        image = read_picture(validate_bytes(item))
        return Call(image, {}, _picture_cost(image))

    def examples(self) -> list[Any]:
        return [example_picture()]


class SmallPicture(Picture):
    """For a task that works out a number for each pixel of the upload, or several."""

    def read(self, item: Any) -> Call:
        call = super().read(item)
        width, height = call.argument.size
        within("the image's number of pixels", width * height, 1, _MAX_MAPPED_PIXELS)
        return call


class Sound(Kind):
    def read(self, item: Any) -> Call:
        rate = self._pipeline.feature_extractor.sampling_rate
        longest = self._options.get("max_audio_seconds", _MAX_AUDIO_SECONDS)
        samples = read_wav(validate_bytes(item), rate, longest)
        # Whisper reads past its first window only by following its own timestamps.
        is_whisper = self._pipeline.model.config.model_type == "whisper"
        is_long = is_whisper and len(samples) > self._pipeline.feature_extractor.n_samples
        keywords = {"return_timestamps": True} if is_long else {}
        return Call(samples, keywords, len(samples) / rate * _AUDIO_TOKENS_A_SECOND)

    def examples(self) -> list[Any]:
        return [example_wav()]


class _Captioned(TypedDict):
    image: bytes
    text: str


class PictureAndText(Kind):
    _fields = staticmethod(validator_for(_Captioned, globals()))

    def read(self, item: Any) -> Call:
        fields = self._fields(item if isinstance(item, dict) and "image" in item else _bare(item))
        image, text = read_picture(fields["image"]), fields["text"]
        cost = _picture_cost(image) + (self.count(text) if text else 0)
        greedy = {"generate_kwargs": {"do_sample": False}}
        if not getattr(self._pipeline.processor, "chat_template", None):
            return Call(image, {"text": text, **greedy}, cost)
        placeholder = getattr(self._pipeline.processor, "image_token", None)
        if placeholder and str(placeholder) in text:
            raise InvalidInput(f"the text may not hold {placeholder}, which stands for the image")
        content = [{"type": "image", "image": image}, {"type": "text", "text": text}]
        chat = [{"role": "user", "content": content}]
        return Call(None, {"text": chat, "return_full_text": False, **greedy}, cost)

    def run(self, call: Call, parameters: dict[str, Any]) -> Any:
        """The pipeline would echo a chat whole, with its image."""
        prompt = call.keywords.get("text")
        text = prompt[0]["content"][-1]["text"] if isinstance(prompt, list) else prompt
        return [{**answer, "input_text": text} for answer in super().run(call, parameters)]

    def examples(self) -> list[Any]:
        return [example_picture()]


def _bare(image: Any) -> dict[str, Any]:
    return {"image": image, "text": ""}


class _Page(TypedDict):
    question: str
    word_boxes: list[tuple[str, tuple[int, int, int, int]]]


class Document(Kind):
    """Words and their boxes come with the request, or the pipeline would need Tesseract."""

    _fields = staticmethod(validator_for(_Page, globals()))

    def read(self, item: Any) -> Call:
        fields = self._fields(item)
        if "image" not in fields and self._pipeline.image_processor is not None:
            raise InvalidInput('the key "image" is missing')
        words = fields["word_boxes"]
        within("the number of words", len(words), 1, _MAX_DOCUMENT_WORDS)
        for word, box in words:
            _check_short(word, "a word")
            for coordinate in box:
                within("a box's coordinates", coordinate, 0, 1000)
        # The question is repeated in each window, and half of a window is overlap.
        longest = self.tokenizer.model_max_length // 4
        count_tokens(self.tokenizer, fields["question"], longest, "question")
        image = read_picture(validate_bytes(fields["image"])) if "image" in fields else None
        page = {
            "image": image,
            "question": fields["question"],
            "word_boxes": [(word, list(box)) for word, box in words],
        }
        return Call(page, {}, len(words) + (0 if image is None else _picture_cost(image)))

    def examples(self) -> list[Any]:
        words = [["good", [0, 0, 90, 20]], ["film", [100, 0, 190, 20]]]
        return [{"image": example_picture(), "question": "What?", "word_boxes": words}]


class _TableQuery(TypedDict):
    query: str
    table: dict[str, list[str]]


class Table(Kind):
    _fields = staticmethod(validator_for(_TableQuery, globals()))

    def read(self, item: Any) -> Call:
        fields = self._fields(item)
        query, table = fields["query"], fields["table"]
        if len({len(column) for column in table.values()}) != 1:
            raise InvalidInput("the table needs columns, all of one length")
        cells = [cell for column in table.values() for cell in column]
        within("the number of cells", len(cells), 1, _MAX_CELLS)
        for text in (*table, *cells):
            _check_short(text, "a cell")
        if not query.strip():
            raise InvalidInput("the query is empty")
        _check_short(query, "the query")
        longest = self.tokenizer.model_max_length // 2  # Or it would crowd out every row.
        if len(self.tokenizer.tokenize(query)) > longest:
            raise too_long("query", longest)
        return Call({"query": query, "table": table}, {}, len(cells))

    def examples(self) -> list[Any]:
        return [{"query": "Which film?", "table": {"film": ["good", "bad"]}}]


def _check_short(text: str, what: str) -> None:
    within(f"the length of {what}", len(check_unicode(text)), 0, _MAX_WORD_CHARACTERS)
