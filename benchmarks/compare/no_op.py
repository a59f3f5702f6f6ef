"""A handler that does no work, to show what the server itself costs."""

from surehand import Handler


class NoOp(Handler):
    def load(self, model_dir, device):
        return len

    def predict(self, texts: list[str]) -> list[int]:
        return [self.model(text) for text in texts]
