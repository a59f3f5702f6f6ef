"""A short, seeded run of the fuzzer in `fuzz_requests.py`."""

import sys
from pathlib import Path

from support.servers import surehand

HARNESS = Path(__file__).with_name("fuzz_requests.py")
RUNS = 60_000


def test_a_short_seeded_run_finds_no_crash(tmp_path):
    result = surehand(
        *(HARNESS, "corpus", "-seed=1", f"-runs={RUNS}", "-max_len=1024", "-timeout=60"),
        command=[sys.executable],
        cwd=tmp_path,
        env={"PYTHONHASHSEED": "0"},
    )
    assert result.returncode == 0, result.stdout[-4000:]
    assert f"Done {RUNS} runs" in result.stdout
