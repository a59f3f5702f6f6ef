from typing import Literal, TypedDict

from surehand import Handler


class Answer(TypedDict):
    count: int
    words: list[str]


class Words(Handler):
    """Splits a text. <img src="/picture.png"> **Not bold**, and [no link](/elsewhere)."""

    examples = ("<b>Good</b> morning",)

    def predict(
        self, texts: list[str], case: Literal["lower", "upper"] | None = None
    ) -> list[Answer]:
        split = [(getattr(text, case)() if case else text).split() for text in texts]
        return [{"count": len(words), "words": words} for words in split]
