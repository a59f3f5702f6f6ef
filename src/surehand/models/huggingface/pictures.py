"""Images as transformers' processors want them."""

from __future__ import annotations

import io
from typing import Any

from surehand.core.errors import InvalidInput
from surehand.models.images import decode_image

# Most processors scale the shorter side to a fixed size, which would make a sliver enormous.
_MAX_ASPECT_RATIO = 100


def read_picture(content: bytes) -> Any:
    import transformers

    image = decode_image(content)
    if max(image.size) > _MAX_ASPECT_RATIO * min(image.size):
        raise InvalidInput(
            f"the image is {image.width} by {image.height} pixels, and one side may be at most "
            f"{_MAX_ASPECT_RATIO} times the other. Crop it"
        )
    if image.height in (1, 3) and transformers.__version__.startswith("4."):
        image = image.resize((image.width * 2, image.height * 2))  # Or rows pass for channels.
    return image.convert("RGB")


def to_png(image: Any) -> bytes:
    file = io.BytesIO()
    image.save(file, "PNG")
    return file.getvalue()


def example_picture() -> bytes:
    from PIL import Image

    return to_png(Image.radial_gradient("L"))
