"""A handler whose annotation can never take its task's item is refused when it loads."""

from collections.abc import Sequence
from typing import Annotated, Any, TypedDict

import pydantic
import pytest

import surehand
from surehand.core.engine.loading import Loader, ModelSpec
from surehand.core.errors import SetupError
from surehand.core.model_config import ModelConfig


class Message(TypedDict):
    role: str
    content: str


def never_run(value):
    raise AssertionError("a validator ran")


class Chat(pydantic.RootModel):
    root: Annotated[list[dict], pydantic.BeforeValidator(never_run)]


def load(task, annotation, folder):
    @surehand.serves(task)
    class Own(surehand.Handler):
        def predict(self, items: list[annotation]):
            return items

    return Loader(ModelSpec(lambda: Own, folder, ModelConfig())).engine()


@pytest.mark.parametrize(
    ("task", "annotation", "cure"),
    [
        *(("chat", each, "list[dict]") for each in (str, list[str], dict, Message, str | None)),
        ("completions", list[dict], "str"),
        ("embeddings", list[str], "str"),
        ("rerank", str, "tuple[str, str]"),
        ("transcriptions", dict, "bytes"),
    ],
)
def test_an_annotation_that_cannot_fit_is_refused(task, annotation, cure, tmp_path):
    with pytest.raises(SetupError) as raised:
        load(task, annotation, tmp_path)
    assert f"Annotate each item as {cure}," in str(raised.value)


@pytest.mark.parametrize(
    ("task", "annotation"),
    [
        *(("chat", each) for each in (Any, list, Sequence[Message], str | list[dict], Chat)),
        ("embeddings", str | bytes),
        ("rerank", tuple[str, str]),
        ("transcriptions", bytes),
    ],
)
def test_an_annotation_that_may_fit_loads(task, annotation, tmp_path):
    assert type(load(task, annotation, tmp_path).handler).__name__ == "Own"


def test_a_subclass_of_a_ready_made_handler_may_take_other_items(tmp_path):
    class Products(surehand.Embedder):
        def load(self, model_dir, device): ...

        def preprocess(self, item: dict):
            return item

        examples = ()

    engine = Loader(ModelSpec(lambda: Products, tmp_path, ModelConfig())).engine()
    assert isinstance(engine.handler, Products)
