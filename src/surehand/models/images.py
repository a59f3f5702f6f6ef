"""Decoding an uploaded image, for the handlers that take one."""

from __future__ import annotations

import io
import warnings
from typing import Any

from surehand.core.errors import InvalidInput

MAX_PIXELS = 50_000_000
# Not every format that Pillow knows: for EPS, it would run Ghostscript on the upload.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF")


def decode_image(content: bytes) -> Any:
    """An upright Pillow image, in the mode that it was saved in."""
    from PIL import Image, ImageOps

    too_large = InvalidInput(f"the image has more than {MAX_PIXELS:,} pixels. Scale it down")
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", Image.DecompressionBombWarning)
            image = Image.open(io.BytesIO(content), formats=_FORMATS)
        if image.width * image.height <= MAX_PIXELS:  # Known from the header alone.
            return ImageOps.exif_transpose(image)
    except Image.DecompressionBombError:
        pass
    except MemoryError:
        raise
    except Exception:  # Each decoder has its own errors.
        raise InvalidInput(f"expected a whole image in one of {', '.join(_FORMATS)}") from None
    raise too_large
