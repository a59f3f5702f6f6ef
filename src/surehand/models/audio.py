"""Decodes an uploaded sound with libsndfile and resamples it with soxr, within fixed limits.

The pipelines would pass the upload to ffmpeg, which follows playlists to other files and URLs.
"""

from __future__ import annotations

import io
import re
from typing import Any

from surehand.core.errors import InvalidInput
from surehand.models.base import require

_COMPRESSED_FORMATS = ("FLAC", "OGG", "MP3")
# libsndfile knows more formats, but tells some by so few bytes that it would read junk as sound.
_FORMATS = ("WAV", "WAVEX", "RF64", "W64", "AIFF", *_COMPRESSED_FORMATS)
_UNREADABLE = "expected a whole sound file in one of WAV, FLAC, Ogg Vorbis, Ogg Opus, MP3, AIFF"

_RATES = range(4_000, 192_001)
_MIN_SECONDS = 0.1  # An audio model's first convolutions need about this much input.
# Silence compresses to almost nothing, so only this and the length limit the work of decoding.
_MAX_COMPRESSED_CHANNELS = 8
_BLOCK_SAMPLES = 2**18
# Full scale is 1, but some programs write floats on the scale of 16-bit integers.
_MAX_AMPLITUDE = 2**16

_MAX_WAV_CHUNKS = 100
# A chunk's name or a tag follows the samples of a WAV file whose header is right.
_WAV_TRAILER = re.compile(rb"[A-Za-z_][\w ]{3}|TAG|ID3|\0*\Z")
_TAG_MARKS = (b"TAG", b"APETAGEX", b"LYRICS")


class _Upload(io.BytesIO):
    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        """Ignore a damaged header's seek to before the start, which would log a traceback."""
        return self.tell() if offset < 0 and whence == io.SEEK_SET else super().seek(offset, whence)


def read_audio(content: bytes, rate: int, max_seconds: float) -> Any:
    """Decode a sound file into mono float32 samples, resampled to `rate` samples a second."""
    soundfile, soxr = require("soundfile", "transformers"), require("soxr", "transformers")

    class Stream(soundfile.SoundFile):  # type: ignore[misc, name-defined]
        def seekable(self) -> bool:
            """Stop soundfile's seek after each read. It fails on a FLAC file of unknown length."""
            return False

    source = _Upload(_with_true_length(content))
    try:
        with Stream(source) as file:
            _check_header(file)
            samples, saved_rate = _read_mono(file, max_seconds), file.samplerate
            if file.format in _COMPRESSED_FORMATS:
                _check_all_read(source.read(), len(content))
    except soundfile.LibsndfileError:
        raise InvalidInput(_UNREADABLE) from None
    if len(samples) < _MIN_SECONDS * saved_rate:
        raise _wrong_length(f"{len(samples) / saved_rate:.2f}", max_seconds)
    return samples if saved_rate == rate else soxr.resample(samples, saved_rate, rate)


def _with_true_length(content: bytes) -> bytes:
    """Mend a WAV header that was written before the sound was complete, and gives too few bytes."""
    if not content.startswith(b"RIFF"):
        return content
    end = 12
    for _ in range(_MAX_WAV_CHUNKS):
        at, size = end, int.from_bytes(content[end + 4 : end + 8], "little")
        end = at + 8 + size + size % 2
        if content[at : at + 4] == b"data":
            # Some programs leave out the byte that pads an odd size.
            if any(_WAV_TRAILER.match(content, start) for start in (end, end - size % 2)):
                break
            return content[: at + 4] + b"\xff" * 4 + content[at + 8 :]  # This means "to the end".
    return content


def _check_header(file: Any) -> None:
    if file.format not in _FORMATS:
        raise InvalidInput(_UNREADABLE)
    if file.samplerate not in _RATES:
        raise InvalidInput(f"expected 4,000 to 192,000 samples a second, not {file.samplerate:,}")
    if file.format in _COMPRESSED_FORMATS and file.channels > _MAX_COMPRESSED_CHANNELS:
        raise InvalidInput(
            f"the audio has {file.channels} channels, and a compressed file may have at most "
            f"{_MAX_COMPRESSED_CHANNELS}. Mix it down"
        )


def _read_mono(file: Any, max_seconds: float) -> Any:
    """Read a block at a time and count the frames, because the header's count may be too high."""
    import numpy as np

    blocks, count = [np.zeros(0, np.float32)], 0
    step = _BLOCK_SAMPLES // file.channels
    while len(block := file.read(min(step, file.frames - count), "float32", always_2d=True)):
        count += len(block)
        if count > max_seconds * file.samplerate:
            raise _wrong_length(f"more than {max_seconds:g}", max_seconds)
        if not np.abs(block).max() <= _MAX_AMPLITUDE:
            raise InvalidInput("the audio has samples that are NaN or far outside -1 to 1")
        blocks.append(block.mean(axis=1))
    return np.concatenate(blocks)


def _check_all_read(rest: bytes, size: int) -> None:
    """libsndfile stops at the header's length, which it guesses if an MP3 file gives none."""
    if len(rest.rstrip(b"\0")) > max(1000, size / 100) and not rest.startswith(_TAG_MARKS):
        raise InvalidInput(
            "the audio goes on past the length in its header, as when files are joined or an "
            "encoder writes to a pipe. Encode it again into one file"
        )


def _wrong_length(seconds: str, max_seconds: float) -> InvalidInput:
    return InvalidInput(
        f"the audio lasts {seconds} s, and must last from {_MIN_SECONDS} to {max_seconds:g} s"
    )


def example_wav() -> bytes:
    """Return a WAV file of a one-second tone."""
    import numpy as np

    file, tone = io.BytesIO(), np.tile(np.linspace(-0.15, 0.15, 40), 400)
    require("soundfile", "transformers").write(file, tone, 16_000, "PCM_U8", format="WAV")
    return file.getvalue()
