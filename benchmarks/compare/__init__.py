"""surehand beside stock TorchServe, stock KServe, LitServe and mosec. See docs/benchmarks.md."""

import sys
from pathlib import Path

# For `support.servers`, which starts and ends real servers.
sys.path.append(str(Path(__file__).parents[2] / "tests"))
