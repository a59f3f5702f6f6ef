"""The peer: an ordinary TorchServe handler, which pads a request's texts as one batch."""

from typing import Any

import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer
from ts.torch_handler.base_handler import BaseHandler


class Stock(BaseHandler):
    def initialize(self, context: Any) -> None:
        folder = context.system_properties["model_dir"]
        self.tokenizer = AutoTokenizer.from_pretrained(folder)
        self.model = AutoModelForSequenceClassification.from_pretrained(folder).eval()

    @torch.inference_mode()
    def handle(self, data: list[dict[str, Any]], context: Any) -> list[dict[str, Any]]:
        texts = data[0]["body"]["instances"]
        inputs = self.tokenizer(texts, padding=True, truncation=True, return_tensors="pt")
        scores, indices = self.model(**inputs).logits.softmax(-1).max(-1)
        labels = [self.model.config.id2label[index] for index in indices.tolist()]
        return [
            {
                "predictions": [
                    {"label": label, "score": score}
                    for label, score in zip(labels, scores.tolist())
                ]
            }
        ]
