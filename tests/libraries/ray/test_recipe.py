"""The guide's recipe for Ray Data, on a real Ray that stays on loopback."""

import json
import re
import shlex
import sys
import tempfile

import pyarrow as pa
import pyarrow.parquet as pq

from support.projects import write_tree
from support.servers import REPO, surehand

GUIDE = (REPO / "docs/guides/predict.md").read_text()
ON_A_LOCAL_RAY = """
import os, runpy, sys
import ray

sys.path[0] = os.getcwd()
ray.init("local", num_cpus=3, include_dashboard=False, object_store_memory=100_000_000)
assert ray.util.get_node_ip_address() == "127.0.0.1"
del sys.argv[0]
runpy.run_path(sys.argv[0], run_name="__main__")
"""


def test_the_recipe_scores_every_row_and_a_bad_one_fails_alone(tmp_path):
    handler, recipe = re.findall(r"(?ms)^```python\n(.*?)^```", GUIDE)
    arguments = shlex.split(re.search(r"(?m)^python (.*)", GUIDE)[1])
    # Without that YAML file, Ray asks the clouds' metadata services where it is running, even when
    # its usage statistics are off.
    files = {"home/ray_bootstrap_config.yaml": "{}", "tone/handler.py": handler}
    write_tree(tmp_path, {**files, arguments[0]: recipe})
    reviews = [["good " * n, "", None][n % 3] for n in range(1, 3001)]
    pq.write_table(
        pa.table({"id": range(1, 3001), "review": reviews}), tmp_path / "reviews.parquet"
    )
    with tempfile.TemporaryDirectory() as short:  # A socket's path has at most 107 characters.
        environment = {
            "HOME": str(tmp_path / "home"),
            "RAY_TMPDIR": short,
            "RAY_USAGE_STATS_ENABLED": "0",
            # Despite its name, this keeps Ray to loopback on Linux too. Ray otherwise finds its
            # own address by connecting a socket to 8.8.8.8.
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        }
        command = [sys.executable, "-c", ON_A_LOCAL_RAY]
        result = surehand(*arguments, command=command, cwd=tmp_path, env=environment)
    assert result.returncode == 0, result.stdout
    rows = pq.read_table(tmp_path / "scores").sort_by("id").to_pylist()
    assert [row["review"] for row in rows] == reviews
    for row in rows:
        if row["review"]:
            assert json.loads(row["answer"]) == {"happy": True, "words": row["id"]}
            assert row["error"] is None
        else:
            assert row["answer"] is None
            assert ("is blank" if row["review"] == "" else "got null") in row["error"]
