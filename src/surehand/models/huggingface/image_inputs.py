"""Brings an uploaded image into the form that a transformers model and its processor take."""

from __future__ import annotations

from typing import Any

from surehand.core.errors import InvalidInput
from surehand.models.images import read_image

# Most image processors scale the shorter side to a fixed size, which would make a very thin image
# enormous.
_MAX_ASPECT_RATIO = 100


def read_rgb_image(content: bytes) -> Any:
    import transformers

    image = read_image(content)
    if max(image.size) > _MAX_ASPECT_RATIO * min(image.size):
        raise InvalidInput(
            f"the image is {image.width} by {image.height} pixels, and one side may be at most "
            f"{_MAX_ASPECT_RATIO} times the other. Crop it"
        )
    if image.height in (1, 3) and transformers.__version__.startswith("4."):
        # transformers 4 would mistake 1 or 3 rows for the colour channels.
        image = image.resize((image.width * 2, image.height * 2))
    return image


def sample_images() -> list[Any]:
    """Return two images of one size, a smooth grey one and one with colours and fine detail."""
    from PIL import Image

    smooth = Image.radial_gradient("L")
    detail = Image.effect_mandelbrot(smooth.size, (-0.76, 0.09, -0.73, 0.12), 100)
    return [smooth.convert("RGB"), Image.merge("RGB", (detail, smooth, Image.linear_gradient("L")))]


def is_librarys_processor(processor: Any) -> bool:
    """Return whether transformers made this processor, whose calls then change no state."""
    inner = processor._processor if isinstance(processor, _GreyProcessor) else processor
    return type(inner).__module__.startswith("transformers.")


def match_channels(processor: Any, config: Any) -> Any:
    """Return an image processor that takes colour images, even for a model with one channel."""
    parts = (getattr(config, name, None) for name in ("vision_config", "backbone_config"))
    channels = getattr(next(filter(None, parts), config), "num_channels", None)
    timm_input = (getattr(config, "pretrained_cfg", None) or {}).get("input_size")
    is_grey = (timm_input[0] if timm_input else channels) == 1
    return _GreyProcessor(processor) if is_grey else processor


class _GreyProcessor:
    """Makes images grey on their way into a processor, since the pipelines always give it RGB."""

    def __init__(self, processor: Any) -> None:
        self._processor = processor
        processor.do_convert_rgb = False

    def __call__(self, images: Any, *arguments: Any, **keywords: Any) -> Any:
        return self._processor(_as_grey(images), *arguments, **keywords)

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_processor"), name)


def _as_grey(images: Any) -> Any:
    import numpy as np

    if isinstance(images, (list, tuple)):
        return [_as_grey(each) for each in images]
    # Not every processor takes a grey Pillow image, but all take an array with one channel.
    return np.array(images.convert("L"))[None] if hasattr(images, "convert") else images
