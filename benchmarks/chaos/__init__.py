"""Callers check their answers while inputs, workers, connections and the machine misbehave."""

import sys

from benchmarks.measuring import REPO

sys.path.append(str(REPO / "tests"))
