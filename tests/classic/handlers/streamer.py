"""Sends the pieces that each request's JSON lists, in turns, through a module imported late."""

import importlib
import itertools
import json
import os
import threading
import time
from pathlib import Path

from ts.utils.util import PredictionException


def _send(pieces, context, code=200):
    """`pieces` is by row."""
    utils = importlib.import_module("ts.handler_utils.utils")
    ids = {row: context.request_ids[row] for row in pieces}
    utils.send_intermediate_predict_response(pieces, ids, "A message", code, context)


def obey(step, row, context):
    """Return the piece that a step of an order stands for. Text stands for itself."""
    if not isinstance(step, dict):
        return step
    if "hold" in step:
        Path(step["hold"] + ".reached").touch()
        while not Path(step["hold"]).exists():
            time.sleep(0.01)
    if "note" in step:
        with Path(step["note"]).open("a") as notes:
            print("ran", file=notes)
    time.sleep(step.get("sleep", 0))
    if "status" in step:
        context.set_response_status(step["status"], "", row)
    for name, value in step.get("headers", {}).items():
        context.set_response_header(row, name, value)
    if "raise" in step:
        raise ValueError("a secret")
    if "refuse" in step:
        raise PredictionException("No more", step["refuse"])
    if "exit" in step:
        os._exit(3)
    if "code" in step:
        _send({row: "unseen"}, context, step["code"])
    if "size" in step:
        return b"x" * step["size"]
    return {1} if "set" in step else step.get("piece", "")


def steps_of(order):
    steps = itertools.chain(order.get("pieces", []), [order.get("last", "")])
    return itertools.cycle(order["pieces"]) if order.get("endless") else steps


def _stream(orders, context):
    left = {row: steps_of(order) for row, order in enumerate(orders)}
    for turn in itertools.count():
        rows = [
            row
            for row, order in enumerate(orders)
            if order.get("endless") or turn < len(order.get("pieces", []))
        ]
        if not rows:
            return
        _send({row: obey(next(left[row]), row, context) for row in rows}, context)


def handle(data, context):
    if data is None:
        return None
    orders = [row["body"] if "body" in row else json.loads(row["data"]) for row in data]
    for row in range(len(orders)):
        context.set_response_header(row, "x-own", f"one of {len(orders)}")
    if orders[0].get("thread"):
        thread = threading.Thread(target=_stream, args=(orders, context))
        thread.start()
        thread.join()
    else:
        _stream(orders, context)
    return [obey(order.get("last", ""), row, context) for row, order in enumerate(orders)]
