"""The items that are sent: short texts, passages and images. The same seed gives the same items."""

from __future__ import annotations

import base64
import io
import random
import sys
from pathlib import Path

from benchmarks.compare.workloads import BULK
from benchmarks.measuring import read_texts

_SHORTEST, _LONGEST = 100, 498  # Tokens, before a model adds its two special ones.
_GOLDEN_RATIO = (5**0.5 - 1) / 2
_IMAGE_SIZE = (500, 375)  # The most common size in ImageNet.


def split_texts(file: Path | None) -> tuple[list[str], list[str]]:
    """Split the texts into those that are measured and those that `surehand tune` may see."""
    texts = list(dict.fromkeys(read_texts(file)))
    if len(texts) < 2:
        sys.exit(f"{file} needs at least two different texts, one on each line.")
    judged = min(BULK, len(texts) * 3 // 5)
    return texts[:judged], texts[judged:]


def passages(texts: list[str], model_folder: Path, count: int) -> list[str]:
    """Join random texts. The lengths of any first few are spread evenly over the whole range."""
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(model_folder).backend_tokenizer
    tokenizer.no_truncation()
    tokenizer.no_padding()
    chooser, made = random.Random(0), []
    for number in range(count):
        share = (0.5 + number * _GOLDEN_RATIO) % 1
        length = round(_SHORTEST + share * (_LONGEST - _SHORTEST))
        joined = " ".join(text.strip() for text in chooser.choices(texts, k=length))
        _, end = tokenizer.encode(joined, add_special_tokens=False).offsets[length - 1]
        made.append(joined[:end].strip())
    return made


def images(count: int, seed: int) -> list[str]:
    """JPEG files in base64: random crops of scikit-learn's two sample photographs.

    The photographs are by danielbuechele and vultilion on Flickr, under CC BY 2.0.
    """
    from PIL import Image
    from sklearn.datasets import load_sample_images

    photographs = [Image.fromarray(pixels) for pixels in load_sample_images().images]
    chooser, made = random.Random(seed), []
    for _ in range(count):
        photograph = chooser.choice(photographs)
        height = chooser.uniform(0.4, 1) * photograph.height
        width = height * _IMAGE_SIZE[0] / _IMAGE_SIZE[1]
        left = chooser.uniform(0, photograph.width - width)
        top = chooser.uniform(0, photograph.height - height)
        file = io.BytesIO()
        crop = photograph.resize(_IMAGE_SIZE, box=(left, top, left + width, top + height))
        crop.save(file, "JPEG", quality=90)
        made.append(base64.b64encode(file.getvalue()).decode())
    return made
