"""Running without gradients, and recovering from running out of memory."""

from __future__ import annotations

import gc
import re
import sys
from contextlib import AbstractContextManager, nullcontext

_OUT_OF_MEMORY_TYPES = {"MemoryError", "OutOfMemoryError", "ResourceExhaustedError"}
# torch's CPU and MPS allocators, cuBLAS, cuDNN, XLA and ONNX Runtime have no type of their own.
_OUT_OF_MEMORY_TEXT = re.compile(
    r"out of memory|can't allocate memory|not enough memory|failed to allocate"
    r"|_ALLOC_FAILED|RESOURCE_EXHAUSTED|std::bad_alloc",
    re.IGNORECASE,
)


def without_gradients() -> AbstractContextManager[object]:
    torch = sys.modules.get("torch")
    return torch.inference_mode() if torch else nullcontext()


def is_out_of_memory(error: BaseException) -> bool:
    return any(each is not None and _says_so(each) for each in (error, error.__cause__))


def _says_so(error: BaseException) -> bool:
    if any(cls.__name__ in _OUT_OF_MEMORY_TYPES for cls in type(error).__mro__):
        return True
    is_native = isinstance(error, RuntimeError) or type(error).__module__.startswith("onnxruntime")
    return is_native and any(
        _OUT_OF_MEMORY_TEXT.search(text) for text in error.args if isinstance(text, str)
    )


def release_memory() -> None:
    gc.collect()
    torch = sys.modules.get("torch")
    if torch and torch.cuda.is_initialized():
        torch.cuda.empty_cache()
