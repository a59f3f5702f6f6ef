"""It answers each instance or tensor with its own data, unless the data is one of these orders."""

import os
import signal

from ts.utils.util import PredictionException

ANSWERS = {"nan": float("nan"), "huge": 2**70, "set": {1}, "café": "thé \u2028"}


def handle(data, context):
    if data is None:
        return None
    values = [each.get("data", each) if isinstance(each, dict) else each for each in data]
    if values == ["no list"]:
        return {"one": 1}
    return [_obey(each, context) if isinstance(each, str) else each for each in values]


def _obey(order, context):
    verb, _, rest = order.partition(" ")
    if verb == "raise":
        raise ValueError("a secret")
    if verb == "memory":
        raise MemoryError
    if verb == "refuse":
        raise PredictionException("not for me", int(rest))
    if verb == "die":
        os.kill(os.getpid(), signal.SIGSEGV)
    if verb == "status":
        context.set_response_status(int(rest), "as ordered", idx=0)
    if verb == "type":
        context.set_response_content_type(0, rest)
        context.set_response_header(0, "X-Own", "set")
    if verb == "header":
        return str(context.get_request_header(0, rest))
    return ANSWERS.get(order, order)
