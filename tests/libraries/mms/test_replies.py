"""A batch's replies, as the server's own encoder writes them."""

import re
import struct
import uuid

from mms.context import Context, RequestProcessor
from mms.protocol.otf_message_handler import create_predict_response

from surehand.adapters.mms import lay_out


def test_no_read_of_the_front_end_can_end_inside_a_status():
    bodies = [b"1" * size for size in range(1, 40)]
    context = Context("model", ".", {}, len(bodies), None, "")
    context.request_ids = {index: str(uuid.uuid4()) for index in range(len(bodies))}
    context.request_processor = [RequestProcessor({}) for _ in bodies]
    for index in context.request_ids:
        context.set_response_status(418, "a" * (index % 5), index)
        context.set_response_header(index, "server-timing", "total;dur=1")
        context.set_response_content_type(index, "image/" + "x" * index)
    lay_out(bodies, context)
    sent = create_predict_response(bodies, context.request_ids, "Prediction success", 200, context)
    starts = [found.start() for found in re.finditer(struct.pack("!i", 418), sent)]
    assert len(starts) == len(bodies)
    assert all(0 < start % 16 <= 12 for start in starts)
    assert b"server-timing" not in sent
    assert sent.count(b"image/") == len(bodies)
