"""Things that real handlers do, and that TorchServe lets them."""

import multiprocessing
import signal
import time

import torch
from ts.metrics.dimension import Dimension

torch.set_grad_enabled(False)


def _give_up(*_):
    raise TimeoutError


class Habits:
    def initialize(self, context):
        self.context = context
        self.handle = "a device's"
        signal.signal(signal.SIGALRM, _give_up)

    def handle(self, data, context):
        return [getattr(self, row["body"]["habit"])(row["body"]) for row in data]

    def gradients(self, _):
        return torch.nn.Linear(1, 1)(torch.ones(1)).requires_grad

    def pool(self, _):
        with multiprocessing.get_context("fork").Pool(1) as pool:
            return pool.map(self.double, [1, 2])

    def double(self, number):
        return 2 * number

    def alarm(self, _):
        signal.setitimer(signal.ITIMER_REAL, 0.05)
        try:
            time.sleep(60)
        except TimeoutError:
            return "too slow"

    def label(self, order):
        self.context.metrics.add_counter("Seen", 1, dimensions=[Dimension("By", order["label"])])
        return "counted"
