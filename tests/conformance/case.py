"""One kind of model folder: how to save it, what to ask it, and what its library answers."""

import json
import shutil
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from support.huggingface_models import TEXTS, close_to

LONG_TEXT = " ".join(TEXTS * 40)


@dataclass(frozen=True)
class Case:
    handler: str
    save: Callable
    """Takes an empty folder, saves a tiny model there or elsewhere, and returns its folder."""
    library: Callable
    """Opens that folder without surehand, and returns a function from one item to its answer."""
    items: Sequence = tuple(TEXTS)
    overlong: Sequence = (LONG_TEXT,)
    empty: Sequence = ("", " ")
    parameters: Mapping = field(default_factory=dict)
    comparable: Callable = lambda answer: answer
    """Turns the handler's answer into the form of the library's."""
    unused: str = ""
    """A pattern for the names of tensors that no answer depends on, which may be missing."""
    environment: str = ""
    """The name in environments/ that has the library, or "" for .venv."""
    is_packed: bool = True
    """Packing takes seconds, so it is off for a case that only varies another's settings."""


class SavedModel:
    """A case's model, all inside `root`, with the library's answers to the case's items."""

    def __init__(self, case, root):
        self.case, self.root = case, root
        self.folder = Path(case.save(root))
        if not self.folder.is_relative_to(root):
            self.folder = Path(shutil.move(self.folder, root / "model"))
        self._library = case.library(self.folder)
        self.answers = [self.library(item) for item in case.items]
        # Otherwise a handler that mixed up the items would pass.
        assert any(close_to(each) != self.answers[0] for each in self.answers)

    def library(self, item):
        return json.loads(json.dumps(self._library(item), default=lambda array: array.tolist()))

    def ask(self, client, items):
        """`client` may also be a server."""
        return list(map(self.case.comparable, client.predict(items, **self.case.parameters)))
