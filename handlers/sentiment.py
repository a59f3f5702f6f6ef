"""A handler written from scratch around a transformers model, to show each hook.

surehand serve handlers/sentiment.py \
    --model-dir distilbert/distilbert-base-uncased-finetuned-sst-2-english
"""

from pathlib import Path
from typing import Any

from transformers import AutoModelForSequenceClassification, AutoTokenizer

from surehand import Handler, InvalidInput


class Sentiment(Handler):
    max_batch_size = 64
    max_batch_cost = 512  # tokens in a chunk, padding included
    examples = ["A warm, sharp and very funny film."]

    def load(self, model_dir: Path, device: str) -> Any:
        self.tokenizer = AutoTokenizer.from_pretrained(model_dir)
        return AutoModelForSequenceClassification.from_pretrained(model_dir)

    def preprocess(self, text: str) -> list[int]:
        if not text.strip():
            raise InvalidInput("the text is empty")
        return list(self.tokenizer.encode(text, truncation=True))

    def cost(self, tokens: list[int]) -> int:
        return len(tokens)

    def predict(self, batch: list[list[int]]) -> Any:
        inputs = self.tokenizer.pad({"input_ids": batch}, return_tensors="pt").to(self.device)
        return self.model(**inputs).logits.softmax(-1).cpu()

    def postprocess(self, scores: Any, threshold: float = 0.5) -> dict[str, Any]:
        index = int(scores[1] > threshold)
        return {"label": self.model.config.id2label[index], "score": scores[index]}
