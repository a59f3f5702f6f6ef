"""Your own handler around a SimpleTransformers wrapper, for records of news.

    surehand serve handlers/news.py --model-dir outputs/

The wrapper's `predict` forks a pool, which hangs a stock TorchServe handler above 8 records.
Here it is safe as it stands.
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
        # surehand moves what is returned to `device`. A dict of args keeps the saved ones.
        args = {"silent": True, "no_cache": True}
        return ClassificationModel("roberta", str(model_dir), args=args, use_cuda=False)

    def preprocess(self, article: Article) -> str:
        if any("\ud800" <= character <= "\udfff" for character in article["main"]):
            raise InvalidInput("main holds half of a surrogate pair")  # No tokenizer takes it.
        return article["main"]

    def predict(self, texts: list[str]) -> list[str]:
        labels, _ = self.model.predict(texts)
        return [str(label) for label in labels]
