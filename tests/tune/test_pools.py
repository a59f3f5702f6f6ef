import math

import pytest

from support.projects import write_tree
from surehand.evaluation.samples import Sample
from surehand.repository.sources import open_source
from surehand.tune.pools import CandidateFailed, PoolLauncher

HANDLER = """
import os
from surehand import Handler

class Pid(Handler):
    def predict(self, numbers: list[int]):
        return [[number, os.getpid()] for number in numbers]
"""


def test_even_a_few_samples_keep_every_worker_busy_and_a_bad_file_is_named(tmp_path):
    file = write_tree(tmp_path / "code", {"pid.py": HANDLER}) / "pid.py"
    launcher = PoolLauncher(open_source(str(file), None, None, [], tmp_path), tmp_path, lambda: 0)
    with launcher.pool({"workers": 2, "device": "cpu"}, math.inf) as pool:
        pool.load()
        answers = pool.run_batch([Sample(number, number) for number in range(7)]).answers
        with pytest.raises(CandidateFailed, match=r"the samples' file cats/\{1\}.txt: expected"):
            pool.run_batch([Sample(0, b"1", "1.txt"), Sample(0, b"no", "cats/{1}.txt")])
    assert [number for number, _ in answers] == list(range(7))
    assert len({pid for _, pid in answers}) == 2
