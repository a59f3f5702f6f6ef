"""Short, seeded runs of `make chaos`."""

import re
import sys

import pytest

from support.servers import HOSTS, REPO, surehand

pytestmark = pytest.mark.slow


def run(script, *flags):
    result = surehand(REPO / "benchmarks" / script, *flags, command=[sys.executable])
    assert result.returncode == 0, result.stdout
    return result.stdout


@pytest.mark.parametrize("host", HOSTS)
def test_chaos(host):
    table = run("chaos.py", "--server", host, "--requests", 4000, "--deaths", 6, "--seed", 1)
    assert int(re.search(r"\| loads \| (\d+)", table)[1]) > 4


def test_overload():
    assert run("overload.py", "--seconds", 3).count(" MB |") == 4
