"""The BF16 datatype, which neither `struct` nor numpy has. It is the upper half of a float32."""

from __future__ import annotations

import struct

_INFINITY = 0x7F80


def to_float32(packed: bytes) -> bytes:
    wide = bytearray(2 * len(packed))
    wide[2::4], wide[3::4] = packed[0::2], packed[1::2]
    return bytes(wide)


def from_float32(packed: bytes) -> bytes | None:
    """Round to the nearest, with ties to even. Return None if a finite value would overflow."""
    halves = []
    for (bits,) in struct.iter_unpack("<I", packed):
        half = bits >> 16
        if half & _INFINITY != _INFINITY:
            half = (bits + 0x7FFF + (half & 1)) >> 16
            if half & _INFINITY == _INFINITY:
                return None
        halves.append(half)
    return struct.pack(f"<{len(halves)}H", *halves)
