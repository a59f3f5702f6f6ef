"""One grey picture, saved in every way that must not change what a model sees."""

import io
import struct
import zlib

import numpy as np
from PIL import Image

# Four levels, so that 2 bits hold them. The picture has no symmetry.
LEVELS = np.random.default_rng(0).integers(0, 4, (6, 8), np.uint8).repeat(4, 0).repeat(4, 1)
GREY = LEVELS * np.uint8(85)


def saved(pixels, kind="PNG", mode=None, **options):
    image = Image.fromarray(pixels) if isinstance(pixels, np.ndarray) else pixels
    file = io.BytesIO()
    (image.convert(mode) if mode else image).save(file, kind, **options)
    return file.getvalue()


def png(samples, bits, colour_type, key=()):
    """Write the kinds of PNG that Pillow can only read."""

    def chunk(name, content):
        checked = name + content
        return struct.pack(">I", len(content)) + checked + struct.pack(">I", zlib.crc32(checked))

    height, width = samples.shape[:2]
    digits = np.unpackbits(samples.astype(">u2").reshape(-1, 1).view(np.uint8), axis=1)[:, -bits:]
    rows = np.packbits(digits.reshape(height, -1), axis=1)
    chunks = [
        chunk(b"IHDR", struct.pack(">IIBB3x", width, height, bits, colour_type)),
        chunk(b"tRNS", struct.pack(f">{len(key)}H", *key)) if key else b"",
        chunk(b"IDAT", zlib.compress(b"".join(b"\0" + row.tobytes() for row in rows))),
        chunk(b"IEND", b""),
    ]
    return b"\x89PNG\r\n\x1a\n" + b"".join(chunks)


def retagged(tiff, tag, old, new):
    entry = struct.pack("<HHI", tag, 3, 1)
    assert entry + struct.pack("<H", old) in tiff
    return tiff.replace(entry + struct.pack("<H", old), entry + struct.pack("<H", new))


def _encodings():
    deep, is_white = GREY.astype(np.uint16) * 257, GREY == 255
    alpha = np.where(is_white, 0, 255).astype(np.uint8)
    # In these, the white pixels are transparent, and hide a dark colour.
    hidden = np.where(is_white, 17, GREY).astype(np.uint8)
    deep_hidden = np.where(is_white, 0x1234, deep).astype(np.uint16)
    palette = Image.fromarray(LEVELS).convert("P")
    palette.putpalette([0] * 3 + [85] * 3 + [170] * 3 + [200, 0, 0])
    exif = Image.Exif()
    exif[0x0112] = 6
    return {
        "RGB": saved(GREY, mode="RGB"),
        "palette": saved(GREY, "GIF"),
        "CMYK": saved(GREY, "TIFF", "CMYK"),
        "turned": saved(np.rot90(GREY), exif=exif),
        "turned TIFF": saved(np.rot90(deep), "TIFF", exif=exif),
        "2-bit": png(LEVELS, 2, 0),
        "16-bit": saved(deep),
        "16-bit colour": png(np.dstack([deep] * 3), 16, 2),
        "16-bit big-endian TIFF": saved(deep.astype(">u2"), "TIFF"),
        "16-bit TIFF where 0 is white": retagged(saved(~deep, "TIFF"), 262, 1, 0),
        "32-bit to 255": saved(GREY.astype(np.int32), "TIFF"),
        "32-bit to 65,535": saved(deep.astype(np.int32), "TIFF"),
        "32-bit signed": saved(GREY.astype(np.int32) * (2**31 // 255), "TIFF"),
        "32-bit unsigned": retagged(saved(GREY * np.uint32(0x01010101), "TIFF"), 339, 2, 1),
        "float to 1": saved(GREY / np.float32(255), "TIFF"),
        "float a little over 1": saved(np.where(is_white, 1.1, GREY / 255).astype("f4"), "TIFF"),
        "float to 255": saved(GREY.astype(np.float32), "TIFF"),
        "alpha": saved(np.dstack([hidden] * 3 + [alpha])),
        "alpha WebP": saved(np.dstack([hidden] * 3 + [alpha]), "WEBP", lossless=True, exact=True),
        "black of varying alpha": saved(np.dstack([GREY * 0, ~GREY])),
        "16-bit alpha": png(np.dstack([deep_hidden, alpha * np.uint16(257)]), 16, 4),
        "palette key": saved(palette, "GIF", transparency=3),
        "palette alpha": saved(palette, transparency=b"\xff\xff\xff\0"),
        "grey key": saved(hidden, transparency=17),
        "colour key": saved(hidden, mode="RGB", transparency=(17, 17, 17)),
        "4-bit key": png(hidden // 17, 4, 0, [1]),
        "16-bit key": png(deep_hidden, 16, 0, [0x1234]),
        "16-bit colour key": png(np.dstack([deep_hidden] * 3), 16, 2, [0x1234] * 3),
    }


PLAIN = saved(GREY)
ENCODINGS = _encodings()
