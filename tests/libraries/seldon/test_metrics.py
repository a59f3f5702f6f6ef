"""A handler's own metrics, on the Prometheus endpoint of Seldon's wrapper."""

import shutil

from support.counting import COUNTING, check_counts, expect
from support.seldon import INSTALLED, over_grpc, seldon

GLUE = 'from surehand import SeldonModel\n\nModel = SeldonModel("counting.py")\n'


def test_no_count_is_lost_or_shown_to_a_caller(tmp_path):
    shutil.copy(COUNTING, tmp_path)
    (tmp_path / "Model.py").write_text(GLUE)
    flags = ("--threads", 32, "--grpc-threads", 32)
    with seldon(tmp_path, "Model", *flags, env=INSTALLED) as rest, over_grpc(rest) as grpc:
        expect(rest, "imports_total", 2, model="counting")
        check_counts(rest, method="exported_method", worker_id="rest-0")
        check_counts(grpc, method="exported_method", worker_id="grpc-0")
        assert rest.send({"strData": "a"}).json()["meta"] == {}
