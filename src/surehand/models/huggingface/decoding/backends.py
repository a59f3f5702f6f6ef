"""Chooses the backend that decodes a loaded generator's sequences."""

from __future__ import annotations

from typing import Any

from surehand.models.huggingface.decoding.decoder import Decoder


def decoder_for(handler: Any) -> Decoder:
    """Return the backend for a handler whose `load` has ended."""
    return Decoder()
