"""Decodes uploaded images and audio within fixed limits, and makes examples for warm-up."""

from __future__ import annotations

import io
import warnings
import wave
from typing import Any

from surehand.core.errors import InvalidInput

MAX_PIXELS = 50_000_000
# Pillow knows more formats, but some are unsafe: for EPS, it would run Ghostscript on the upload.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF")

# Most image processors scale the shorter side to a fixed size, which would make a very thin image
# enormous.
_MAX_ASPECT_RATIO = 100

_RATES = range(4_000, 192_001)
_MIN_SECONDS = 0.1  # An audio model's first convolutions need about this much input.


def decode_image(content: bytes) -> Any:
    """Return a Pillow image, turned upright by its EXIF data, in the mode that it was saved in."""
    from PIL import Image, ImageOps

    too_large = InvalidInput(f"the image has more than {MAX_PIXELS:,} pixels. Scale it down")
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", Image.DecompressionBombWarning)
            image = Image.open(io.BytesIO(content), formats=_FORMATS)
        # The header gives the size, so no pixel has been decoded yet.
        if image.width * image.height <= MAX_PIXELS:
            return ImageOps.exif_transpose(image)
    except Image.DecompressionBombError:
        pass
    except MemoryError:
        raise
    except Exception:  # Each of Pillow's decoders raises its own types of error.
        raise InvalidInput(f"expected a whole image in one of {', '.join(_FORMATS)}") from None
    raise too_large


def read_rgb_image(content: bytes) -> Any:
    """Decode an image into the form that transformers' image processors take."""
    import transformers

    image = decode_image(content)
    if max(image.size) > _MAX_ASPECT_RATIO * min(image.size):
        raise InvalidInput(
            f"the image is {image.width} by {image.height} pixels, and one side may be at most "
            f"{_MAX_ASPECT_RATIO} times the other. Crop it"
        )
    if image.height in (1, 3) and transformers.__version__.startswith("4."):
        # transformers 4 would mistake 1 or 3 rows for the colour channels.
        image = image.resize((image.width * 2, image.height * 2))
    return image.convert("RGB")


def to_png(image: Any) -> bytes:
    file = io.BytesIO()
    image.save(file, "PNG")
    return file.getvalue()


def example_image() -> bytes:
    from PIL import Image

    return to_png(Image.radial_gradient("L"))


def read_wav(content: bytes, rate: int, max_seconds: float) -> Any:
    """Decode a WAV file into mono float32 samples, resampled to `rate` samples a second.

    The pipelines would pass the upload to ffmpeg, which follows playlists to other files and URLs.
    """
    import numpy as np

    try:
        with wave.open(io.BytesIO(content)) as file:
            channels, width, saved_rate = file.getparams()[:3]
            frames = file.readframes(file.getnframes())
    except (wave.Error, EOFError, RuntimeError):
        raise InvalidInput("expected a WAV file of PCM samples") from None
    if saved_rate not in _RATES or width > 4:
        raise InvalidInput("expected 4,000 to 192,000 samples a second, of up to 32 bits")
    count = len(frames) // (channels * width)
    if not _MIN_SECONDS <= count / saved_rate <= max_seconds:
        raise InvalidInput(
            f"the audio lasts {count / saved_rate:.2f} s, and must last from {_MIN_SECONDS} "
            f"to {max_seconds:g} s"
        )
    # Copy each sample into the high bytes of a 32-bit integer. Only 8-bit samples are unsigned.
    wide = np.zeros((count * channels, 4), np.uint8)
    wide[:, -width:] = np.frombuffer(frames, np.uint8, len(wide) * width).reshape(-1, width)
    if width == 1:
        wide[:, -1] ^= 0x80
    samples = wide.view("<i4").reshape(count, channels).mean(axis=1) / 2**31
    if saved_rate != rate:
        wanted = round(count * rate / saved_rate)
        samples = np.fft.irfft(np.fft.rfft(samples), wanted) * (wanted / count)
    return samples.astype(np.float32)


def example_wav() -> bytes:
    """Return a WAV file of a one-second tone."""
    content = io.BytesIO()
    with wave.open(content, "wb") as file:
        file.setparams((1, 1, 16_000, 0, "NONE", ""))
        file.writeframes(bytes(range(108, 148)) * 400)
    return content.getvalue()
