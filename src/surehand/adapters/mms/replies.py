"""Laying out a batch's replies so that Multi Model Server's front end can read them.

It decodes what has arrived after each read of its socket. If that ends inside a header or a status,
it kills the worker and fails the batch. Its reads end at multiples of 16 bytes.
"""

from __future__ import annotations

from typing import Any

from surehand.core.protocol.messages import JSON

_READ_STEP = 16
_NUMBERS_BYTES = 6 * 4  # Four lengths, the status and the count of headers


def lay_out(bodies: list[bytes], context: Any) -> None:
    """Send no headers, and fill each reply to a whole step.

    The first status lies inside a step, and so then does every other.
    """
    context.get_response_content_type = lambda _: JSON  # It has a field of its own.
    for index, body in enumerate(bodies):
        context.get_response_headers(index).clear()
        status, phrase = context.get_response_status(index)
        phrase = phrase or ""
        size = _NUMBERS_BYTES + len(context.request_ids[index] + JSON + phrase) + len(body)
        context.set_response_status(status, phrase + " " * (-size % _READ_STEP), index)
