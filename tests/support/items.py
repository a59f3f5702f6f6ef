"""Images to send, good and bad, and a way to see an item refused."""

import base64
import io

import numpy as np
import pytest
from PIL import Image

from surehand.testing import RequestError


def saved(image, kind="PNG"):
    file = io.BytesIO()
    image.save(file, kind)
    return file.getvalue()


def b64(content):
    return base64.b64encode(content).decode()


def noise(width, height, seed=0):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (height, width, 3), "u1"))


def bad_images(real_file):
    """Each item, with what its error must say. `real_file` is where a good image can be saved."""
    whole = saved(noise(64, 64))
    real_file.write_bytes(whole)
    return [
        (b"", "expected a whole image"),
        (b"not an image", "expected a whole image"),
        (whole[: len(whole) // 2], "expected a whole image"),
        (saved(Image.new("1", (9000, 9000))), "pixels"),
        (str(real_file), "never opened"),
        (real_file.as_uri(), "never opened"),
        ("\ud800", "expected base64"),
        (None, "got null"),
    ]


def refusal(client, item, **parameters):
    """The text of the 400 that this item gets."""
    with pytest.raises(RequestError) as caught:
        client.predict([item], **parameters)
    assert caught.value.status == 400, caught.value
    return str(caught.value)
