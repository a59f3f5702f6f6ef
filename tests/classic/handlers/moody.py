"""A plain class that does what each request's JSON tells it to, good or bad."""

import json
import os
import signal
import sys
import time
from pathlib import Path

from ts.utils.util import PredictionException


def _circle():
    circle = []
    circle.append(circle)
    return circle


def _hold(gate):
    """Keep the worker busy until the test opens the gate."""
    Path(gate + ".reached").touch()
    while not Path(gate).exists():
        time.sleep(0.01)


VALUES = {
    "bytes": lambda: b"\x00\xff raw",
    "bytearray": lambda: bytearray(b"mutable"),
    "set": lambda: {1},
    "nested bytes": lambda: {"value": b"x"},
    "nan": lambda: [float("nan"), float("inf")],
    "tuple": lambda: (1, (2,)),
    "number keys": lambda: {1: "one", None: "none"},
    "surrogate": lambda: "\ud800",
    "circle": _circle,
}
ERRORS = {
    "value": ValueError("a secret"),
    "cuda": RuntimeError("CUDA error: device-side assert triggered"),
    "memory": MemoryError(),
    "default": PredictionException("No code was given"),
}
DEATHS = {
    "exit": lambda: sys.exit(3),
    "segfault": lambda: os.kill(os.getpid(), signal.SIGSEGV),
    "hang": lambda: time.sleep(600),
}


class Moody:
    def initialize(self, context):
        self.loads = getattr(self, "loads", 0) + 1
        if "hold" in context.model_yaml_config:
            _hold(context.model_yaml_config["hold"])

    def handle(self, data, context):
        self.batch_size = len(data)
        orders = [row["body"] if "body" in row else json.loads(row["data"]) for row in data]
        if "whole" in orders[0]:
            return orders[0]["whole"]
        return [self._obey(order, index, context) for index, order in enumerate(orders)]

    def _obey(self, order, index, context):
        if "note" in order:
            with Path(order["note"]).open("a") as notes:
                print(self.batch_size, file=notes)
        if "hold" in order:
            _hold(order["hold"])
        if "initialize" in order:
            self.initialize(context)
        if "status" in order:
            context.set_response_status(*order["status"], idx=index)
        if "all" in order:
            context.set_all_response_status(*order["all"])
        if "type" in order:
            context.set_response_content_type(index, order["type"])
        for name, value in order.get("headers", {}).items():
            context.set_response_header(index, name, value)
        if "refuse" in order:
            raise PredictionException(*order["refuse"])
        if "raise" in order:
            raise ERRORS[order["raise"]]
        if "die" in order:
            DEATHS[order["die"]]()
        if "make" in order:
            return VALUES[order["make"]]()
        if "show" in order:
            return {"answer": order.get("answer"), order["show"]: getattr(self, order["show"])}
        return order.get("answer", "fine") if "size" not in order else b"x" * order["size"]
