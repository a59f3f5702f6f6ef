"""Decoding an uploaded WAV file. The pipelines would hand it to ffmpeg, which follows playlists."""

from __future__ import annotations

import io
import wave
from typing import Any

from surehand.core.errors import InvalidInput

_RATES = range(4_000, 192_001)
_LEAST_SECONDS = 0.1  # A model's first convolutions need about this much.


def read_wav(content: bytes, rate: int, max_seconds: float) -> Any:
    """One channel of float32 samples, `rate` to the second."""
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
    if not _LEAST_SECONDS <= count / saved_rate <= max_seconds:
        raise InvalidInput(
            f"the audio lasts {count / saved_rate:.2f} s, and must last from {_LEAST_SECONDS} "
            f"to {max_seconds:g} s"
        )
    # Samples of any width become the high bytes of 32-bit ones. Only 8-bit ones are unsigned.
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
    """A second of a buzz."""
    content = io.BytesIO()
    with wave.open(content, "wb") as file:
        file.setparams((1, 1, 16_000, 0, "NONE", ""))
        file.writeframes(bytes(range(108, 148)) * 400)
    return content.getvalue()
