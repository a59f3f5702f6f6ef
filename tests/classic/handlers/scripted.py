"""A BaseHandler subclass. It suits a TorchScript model and an eager one alike."""

import json
import multiprocessing

import torch
from ts.torch_handler.base_handler import BaseHandler


def _parallel_sum(_=None):
    return (torch.ones(1000, 1000) + 1).sum().item()


def _forked_sum(patience):
    """OpenMP's threads are not in the child, which waits for them for ever."""
    torch.set_num_threads(2)
    _parallel_sum()
    with multiprocessing.get_context("fork").Pool(1) as pool:
        try:
            return pool.apply_async(_parallel_sum).get(patience)
        except multiprocessing.TimeoutError:
            return "the child hung"


class Scores(BaseHandler):
    def preprocess(self, data):
        values = [row.get("data") or row.get("body") for row in data]
        rows = [value if isinstance(value, list) else json.loads(value) for value in values]
        return torch.tensor(rows, dtype=torch.float32)

    def postprocess(self, data):
        if patience := self.context.get_request_header(0, "X-Fork"):
            return [_forked_sum(float(patience))]
        if self.context.get_request_header(0, "X-Show") == "tensor":
            return [row.clone() for row in data]
        labels = [self.mapping[str(index)] for index in range(data.shape[1])]
        return [dict(zip(labels, row)) for row in data.tolist()]

    def get_insights(self, tensor, raw, target=0):
        rows = tensor.clone().requires_grad_()
        self.model(rows)[0, target].backward()
        return rows.grad.tolist()

    def describe_handle(self):
        return {"labels": self.mapping, "device": str(self.device)}
