"""surehand beside other model servers and specialised libraries. See docs/benchmarks.md."""

import os
import sys
from pathlib import Path

# For `support.servers`, which starts and ends real servers.
sys.path.append(str(Path(__file__).parents[2] / "tests"))

# Infinity, ONNX Runtime and huggingface_hub would send usage data. Every process inherits these.
os.environ.update(
    DO_NOT_TRACK="1",
    INFINITY_ANONYMOUS_USAGE_STATS="0",
    ORT_DISABLE_TELEMETRY="1",
    HF_HUB_DISABLE_TELEMETRY="1",
)
