"""The rows of the comparison: each peer, and each way of running surehand."""

from __future__ import annotations

from typing import NamedTuple


class Specialist(NamedTuple):
    """A peer for embedders and rerankers. All but Infinity are libraries, which mosec serves."""

    title: str
    library: str
    runtime: str = "onnx"
    precision: str = "float32"

    @property
    def environment(self) -> str:
        return "onnx-libraries" if self.runtime == "onnx" else "infinity"


STOCK = {
    "kserve": "stock KServe",
    "torchserve": "stock TorchServe",
    "litserve": "LitServe",
    "mosec": "mosec",
}
_ST = "sentence-transformers"
SPECIALISTS = {
    "infinity": Specialist("Infinity", "infinity", "eager"),
    "infinity-onnx": Specialist("Infinity", "infinity"),
    "fastembed": Specialist("fastembed on mosec", "fastembed"),
    "st-onnx": Specialist(f"{_ST} on mosec", _ST),
    "infinity-bf16": Specialist("Infinity", "infinity", "eager", "bfloat16"),
    "infinity-int8": Specialist("Infinity", "infinity", precision="int8"),
    "fastembed-int8": Specialist("fastembed on mosec", "fastembed", precision="int8"),
    "st-onnx-int8": Specialist(f"{_ST} on mosec", _ST, precision="int8"),
}
MATCHED = {f"{name}-matched": title for name, title in STOCK.items()}
"""The stock servers again, with the runtime and precision of the tuned row."""
TITLES = {
    **STOCK,
    **{name: specialist.title for name, specialist in SPECIALISTS.items()},
    "surehand-torchserve": "surehand on TorchServe",
    "surehand": "surehand, built-in server",
    "bare": "bare loop",
    **MATCHED,
    "tuned": "surehand, built-in server, tuned",
    "bare-tuned": "bare loop, tuned",
}
PEERS = (*STOCK, *SPECIALISTS, *MATCHED)
FLOAT32_PEERS = (
    *STOCK,
    *(name for name, specialist in SPECIALISTS.items() if specialist.precision == "float32"),
)
BUILT_IN = ("surehand", "tuned")
NEED_TUNING = (*MATCHED, "tuned", "bare-tuned")
SERVERS = tuple(name for name in TITLES if not name.startswith("bare"))
FOR_PASSAGES = ("kserve", "mosec", *SPECIALISTS, *BUILT_IN)
"""On passages the model takes nearly all the time, so the other rows would repeat these."""
