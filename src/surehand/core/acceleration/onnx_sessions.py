"""Opens ONNX Runtime's sessions."""

from __future__ import annotations

import ctypes
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from weakref import WeakSet

CONTRIB = "com.microsoft"
"""The domain of ONNX Runtime's own operators."""

_sessions: WeakSet[Any] = WeakSet()


def session_options(threads: int) -> Any:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = 4  # ONNX Runtime also raises its errors, so it need not log them.
    # Stop the threads from spinning between calls, when the tokenizer and the front end need the
    # cores.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    options.enable_mem_pattern = False  # Otherwise it keeps a memory plan for every chunk shape.
    return options


def open_session(
    model: Path | bytes, options: Any, providers: Sequence[Any] = ("CPUExecutionProvider",)
) -> Any:
    import onnxruntime

    session = onnxruntime.InferenceSession(model, options, providers=list(providers))
    _sessions.add(session)
    return session


def _leak_sessions() -> None:
    """Freeing a session waits for its threads, so a forked child, which has none, would hang."""
    for session in _sessions:
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(session))


os.register_at_fork(after_in_child=_leak_sessions)
