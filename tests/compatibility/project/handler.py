"""The handler that each release packs. It shouts, and fails on request."""

import os
import time
from pathlib import Path

import surehand


class Shout(surehand.Handler):
    examples = ["hello"]

    def load(self, model_dir, device):
        return (model_dir / "suffix.txt").read_text().strip()

    def cost(self, text):
        return len(text) + 1

    def predict(self, texts: list[str], times: int = 1, hold: str = "") -> list[str]:
        if "refuse" in texts:
            raise surehand.InvalidInput("not that")
        if "raise" in texts:
            raise RuntimeError("a fault in the model")
        if "huge" in texts or texts.count("large") > 1:
            raise MemoryError
        if "crash" in texts:
            os._exit(7)
        if hold:
            Path(hold).touch()
            while Path(hold).exists():
                time.sleep(0.02)
        return [self.answer(text) * times for text in texts]

    def answer(self, text):
        if text == "which surehand":
            return surehand.__file__
        return self.options["prefix"] + text.upper() + self.model
