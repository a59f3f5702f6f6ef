"""One tone, saved in each format that people upload."""

import io
import struct

import numpy as np
import soundfile


def tone(rate=16_000, seconds=1):
    return np.sin(2 * np.pi * 440 * np.arange(int(rate * seconds)) / rate) / 2


def encoded(samples, rate=16_000, kind="WAV", subtype=None):
    file = io.BytesIO()
    soundfile.write(file, samples, rate, subtype, format=kind)
    return file.getvalue()


def streamed_wav(length):
    """A WAV file whose header was written before the number of bytes was known."""
    whole, riff = encoded(tone()), min(length + 36, 2**32 - 1)
    return b"RIFF%b%b%b%b" % (
        struct.pack("<I", riff),
        whole[8:40],
        struct.pack("<I", length),
        whole[44:],
    )


def with_flac_length(flac, frames):
    return flac[:22] + struct.pack(">I", frames) + flac[26:]


LOSSLESS = {
    "24-bit extensible": encoded(tone(), 16_000, "WAVEX", "PCM_24"),
    "float": encoded(tone(), subtype="FLOAT"),
    "double": encoded(tone(), subtype="DOUBLE"),
    "RF64": encoded(tone(), kind="RF64"),
    "AIFF": encoded(tone(), kind="AIFF"),
    "FLAC": encoded(tone(), kind="FLAC"),
    "FLAC of unknown length": with_flac_length(encoded(tone(), kind="FLAC"), 0),
    "WAV with a chunk after it": encoded(tone()) + b"LIST\4\0\0\0INFO",
    "WAV with a tag after it": encoded(tone()) + b"TAG" + bytes(125),
    **{f"WAV that claims {size} bytes": streamed_wav(size) for size in (0, 4096, 2**32 - 1)},
}
LOSSY = {
    "8-bit": encoded(tone(), subtype="PCM_U8"),
    "a-law": encoded(tone(8000), 8000, subtype="ALAW"),
    "mu-law": encoded(tone(8000), 8000, subtype="ULAW"),
    "44.1 kHz stereo": encoded(np.outer(tone(44_100), [0.5, 1.5]), 44_100),
    "16 channels": encoded(np.outer(tone(48_000), [0.5, 1.5] * 8), 48_000),
    "Vorbis": encoded(tone(44_100), 44_100, "OGG", "VORBIS"),
    "Opus": encoded(tone(48_000), 48_000, "OGG", "OPUS"),
    "MP3": encoded(tone(44_100), 44_100, "MP3"),
    "MP3 with a tag after it": encoded(tone(), kind="MP3") + b"APETAGEX" + b"cover" * 999,
}
