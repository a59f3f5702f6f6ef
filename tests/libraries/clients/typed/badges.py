from PIL import Image

from surehand import Handler


class Badges(Handler):
    def predict(self, texts: list[str]) -> list[Image.Image]:
        return [Image.new("RGB", (20 + len(text) % 50, 20), "teal") for text in texts]
