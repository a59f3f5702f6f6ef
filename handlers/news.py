"""Your own handler around a SimpleTransformers wrapper, for records of news.

    surehand serve handlers/news.py --model-dir outputs/

The wrapper's `predict` forks a pool, which hangs a stock TorchServe handler above 8 records.
Under surehand, the same call works unchanged.
"""

from pathlib import Path
from typing import Any, TypedDict

from simpletransformers.classification import ClassificationModel

from surehand import Handler, InvalidInput


class Article(TypedDict):
    main: str


class News(Handler):
    max_batch_size = 64
    examples = ({"main": "Markets closed higher on Friday.", "categories": "business"},)

    def load(self, model_dir: Path, device: str) -> Any:
        # surehand moves the returned model to `device`. Pass args as a dict, which is merged into
        # the saved args.
        args = {"silent": True, "no_cache": True}
        return ClassificationModel("roberta", str(model_dir), args=args, use_cuda=False)

    def preprocess(self, article: Article) -> str:
        if any("\ud800" <= character <= "\udfff" for character in article["main"]):
            raise InvalidInput("main holds half of a surrogate pair")  # Tokenizers refuse it.
        return article["main"]

    def predict(self, texts: list[str]) -> list[str]:
        labels, _ = self.model.predict(texts)
        return [str(label) for label in labels]
