"""Short, seeded runs of the benchmarks that cause faults."""

import re
import sys

import pytest

from support.servers import HOSTS, REPO, surehand

pytestmark = pytest.mark.slow


def run(*arguments):
    result = surehand(*arguments, command=[sys.executable], cwd=REPO)
    assert result.returncode == 0, result.stdout
    return result.stdout


@pytest.mark.parametrize("host", HOSTS)
def test_chaos(host):
    flags = ["--server", host, "--requests", 4000, "--streams", 0, "--rounds", 1, "--seed", 1]
    table = run("-m", "benchmarks.chaos", *flags)
    assert int(re.search(r"\| loads \| (\d+)", table)[1]) > 4


@pytest.mark.parametrize("host", HOSTS)
def test_chaos_with_streams(host):
    flags = ["--server", host, "--requests", 0, "--streams", 600, "--rounds", 1, "--seed", 1]
    table = run("-m", "benchmarks.chaos", *flags)
    assert all(int(n) > 200 for n in re.search(r"whole streams \| (\d+) \| (\d+)", table).groups())


def test_overload():
    assert run("benchmarks/overload.py", "--seconds", 3).count(" MB |") == 4


def test_crashing_inputs_fail_no_good_request():
    table = run("benchmarks/crashing_inputs.py", "--seconds", 2, "--load-seconds", 0)
    assert len(re.findall(r"\| 0 of 19 \|.* s \| [1-3] \|", table)) == 4


def test_management_calls_fail_no_request_and_leave_nothing_behind():
    report = run("benchmarks/model_churn.py", "--calls", 60, "--archives", 6, "--loaded", 2)
    assert int(re.search(r"([\d,]+) right answers", report)[1].replace(",", "")) > 100
    assert report.count(" MB |") == 2
