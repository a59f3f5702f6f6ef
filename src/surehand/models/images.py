"""Decodes an uploaded image, within fixed limits, into the picture that a viewer would show."""

from __future__ import annotations

import io
import warnings
from typing import Any, Callable

from surehand.core.errors import InvalidInput

MAX_PIXELS = 50_000_000
# Pillow knows more formats, but some are unsafe: for EPS, it would run Ghostscript on the upload.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF")

# These are the numbers of TIFF tags.
_BITS_PER_SAMPLE, _PHOTOMETRIC, _SAMPLE_FORMAT = 258, 262, 339
# Pillow scales a PNG's pixels to 8 bits, but not the colour that the file names as transparent.
_KEY_SCALES: dict[str, Callable[[Any], Any]] = {
    "L;2": lambda key: key * 85,
    "L;4": lambda key: key * 17,
    "RGB;16B": lambda key: tuple(each >> 8 for each in key),
}


def read_image(content: bytes, mode: str = "RGB", keeps_depth: bool = False) -> Any:
    """Return an upright Pillow image with 8 bits a channel, in the mode "L", "RGB" or "RGBA".

    Unless the mode has an alpha channel, transparent pixels are shown over white. `keeps_depth`
    leaves a grey image of more than 8 bits as it was saved, if the mode is "L".
    """
    from PIL import Image

    image, tags = _decode(content)
    if image.mode == "F" or image.mode.startswith("I"):
        if keeps_depth and mode == "L":
            return image
        image = _to_8_bits(image, tags)
    if mode != "RGBA" and (image.mode.endswith("A") or "transparency" in image.info):
        cutout = image.convert("RGBA")
        image = Image.new("RGB", image.size, "white")
        image.paste(cutout, mask=cutout)
    elif image.mode == "LAB":  # Pillow cannot convert this straight to grey.
        image = image.convert("RGB")
    return image if image.mode == mode else image.convert(mode)


def _decode(content: bytes) -> tuple[Any, Any]:
    """Return the upright image in the mode that it was saved in, and its tags if it is a TIFF."""
    from PIL import Image, ImageOps

    # `catch_warnings` is not safe on a thread. An appended filter leaves the user's own in force.
    warnings.simplefilter("ignore", Image.DecompressionBombWarning, append=True)
    try:
        image: Any = Image.open(io.BytesIO(content), formats=_FORMATS)
        # The header gives the size, so no pixel has been decoded yet.
        if image.width * image.height <= MAX_PIXELS:
            if image.format == "PNG" and "transparency" in image.info:
                scale = _KEY_SCALES.get(image.tile[0][3], lambda key: key)
                image.info["transparency"] = scale(image.info["transparency"])
            return ImageOps.exif_transpose(image), getattr(image, "tag_v2", {})
    except (Image.DecompressionBombError, Image.DecompressionBombWarning):
        pass
    except MemoryError:
        raise
    except Exception:  # Each of Pillow's decoders raises its own types of error.
        raise InvalidInput(f"expected a whole image in one of {', '.join(_FORMATS)}") from None
    raise InvalidInput(f"the image has more than {MAX_PIXELS:,} pixels. Scale it down")


def _to_8_bits(image: Any, tags: Any) -> Any:
    """Scale a deep grey image. Pillow's `convert` would clip every value above 255 to white."""
    import numpy as np
    from PIL import Image

    values = np.asarray(image)
    bits = tags.get(_BITS_PER_SAMPLE, (16,))[0]
    is_unsigned = tags.get(_SAMPLE_FORMAT, (1,))[0] == 1
    if is_unsigned and bits <= 16:
        # Keep the high bits, as Pillow does for 16-bit colour.
        grey = (values >> (bits - 8)).astype(np.uint8)
    else:
        values = values.view(np.uint32) if is_unsigned else values
        highest = 2 ** (bits if is_unsigned else bits - 1) - 1
        whites = (1, 255, 65_535) if image.mode == "F" else (255, min(highest, 65_535), highest)
        scaled = values.astype(np.float32)
        scaled *= 255 / _white_level(values, whites)
        grey = scaled.clip(0, 255, out=scaled).round(out=scaled).astype(np.uint8)
    if tags.get(_PHOTOMETRIC) == 0:  # Zero means white, which Pillow applies only up to 8 bits.
        grey = 255 - grey
    if "transparency" in image.info:
        alpha = (values != image.info["transparency"]) * np.uint8(255)
        return Image.fromarray(np.dstack([grey, alpha]))
    return Image.fromarray(grey)


def _white_level(values: Any, whites: tuple[int, ...]) -> int:
    """Return the first of `whites` that fits. Such files do not say which value is white."""
    low, high = float(values.min()), float(values.max())
    for white in whites:
        # Resizing or sharpening leaves values a little outside the range.
        if -high / 4 <= low and high <= white * 1.25:
            return white
    raise InvalidInput(
        f"the image's values run from {low:g} to {high:g}, so its black and white are unknown. "
        "Save it with 8 or 16 bits"
    )


def to_png(image: Any) -> bytes:
    file = io.BytesIO()
    image.save(file, "PNG")
    return file.getvalue()


def example_image() -> bytes:
    from PIL import Image

    return to_png(Image.radial_gradient("L"))
