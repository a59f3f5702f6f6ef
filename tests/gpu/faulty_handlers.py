"""Handlers that meet a GPU's faults for real, and meet the nearest thing on a CPU."""

import multiprocessing
import os
import resource
from pathlib import Path

import torch

from surehand import Handler

BLOCK_BYTES = 128 * 2**20
BLOCKS_THAT_FIT = 12
ROWS = 20


class Greedy(Handler):
    """An item is a number and the blocks of memory that it needs."""

    def load(self, model_dir, device):
        room = BLOCKS_THAT_FIT * BLOCK_BYTES
        if device == "cpu":
            used = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
            resource.setrlimit(resource.RLIMIT_AS, (used + room, used + room))
        else:
            total = torch.cuda.get_device_properties(device).total_memory
            torch.cuda.set_per_process_memory_fraction(room / total, device)

    def predict(self, items: list[tuple[int, int]]):
        numbers, blocks = zip(*items)
        # The first half fits even when the second does not, so the retry needs it to be freed.
        size = sum(blocks) * BLOCK_BYTES // 2
        first, second = (torch.empty(size, dtype=torch.uint8, device=self.device) for _ in "ab")
        first[: len(items)] = second[: len(items)] = torch.tensor(numbers)
        doubled = first[: len(items)] + second[: len(items)]
        return [{"twice": each, "chunk": len(items), "pid": os.getpid()} for each in doubled]


class Lookup(Handler):
    """Row N of its table is [N]. A row past the end trips a device-side assert."""

    def load(self, model_dir, device):
        table = torch.nn.Embedding.from_pretrained(torch.arange(ROWS).float()[:, None])
        return _FailsLikeCuda(table) if device == "cpu" else table

    def predict(self, rows: list[int]):
        # The kernel has only been launched, so nothing has failed yet when this returns.
        return self.model(torch.tensor(rows, device=self.device))


class LookupThatWaits(Lookup):
    def predict(self, rows: list[int]):
        return super().predict(rows).tolist()


class _FailsLikeCuda:
    """After one bad index, every later call and every read of a result fails."""

    def __init__(self, table):
        self._table = table
        self._is_broken = False
        torch.cuda.is_initialized = lambda: True
        torch.cuda.synchronize = check = self._check

        class Pending(torch.Tensor):
            @classmethod
            def __torch_function__(cls, function, types, args=(), kwargs=None):
                if function.__name__ in ("tolist", "cpu", "item", "numpy"):
                    check()
                return super().__torch_function__(function, types, args, kwargs)

        self._pending = Pending

    def __call__(self, rows):
        self._check()
        self._is_broken = bool(rows.max() >= ROWS)
        return self._table(rows.clamp(max=ROWS - 1)).as_subclass(self._pending)

    def _check(self, device=None):
        if self._is_broken:
            raise RuntimeError("CUDA error: device-side assert triggered")


def _encode(texts):
    """From 9 texts on, this is large enough for torch to copy it with several threads."""
    return torch.tensor([list(text.encode().ljust(512)) for text in texts])


class ForkingWrapper:
    """Shaped like a SimpleTransformers model: it has no `to`, and forks a pool in `predict`."""

    def __init__(self):
        torch.manual_seed(0)
        self.model = torch.nn.Sequential(torch.nn.EmbeddingBag(256, 4), torch.nn.Dropout())
        self.device = torch.device("cpu")

    def predict(self, texts):
        with multiprocessing.get_context("fork").Pool(1) as pool:
            ids = pool.apply(_encode, [texts])
        return self.model(ids.to(self.device)).tolist()

    def predict_without_fork(self, texts):
        return self.model.eval()(_encode(texts)).tolist()


class Forking(Handler):
    max_batch_size = 1000

    def load(self, model_dir, device):
        torch.ones(1_000_000).sum()  # Loading a real model starts torch's threads too.
        return ForkingWrapper()

    def predict(self, texts: list[str]):
        return [
            {"scores": each, "device": str(self.model.device)} for each in self.model.predict(texts)
        ]
