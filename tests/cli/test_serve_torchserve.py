"""Starting real TorchServe with `serve`."""

import re
import shutil

import pytest

from support.projects import ECHO, assert_plain_error, write_tree
from support.servers import serve, surehand

pytestmark = pytest.mark.slow

REPORTER = """
import logging, os
from surehand import Handler

class Reporter(Handler):
    def predict(self, names):
        logging.getLogger(__name__).info("Reading the environment.")
        return [os.environ[name] for name in names]
"""
UUIDS = "GPU-8932f937-d72c-4106-c12f-20bd9faed9f6,MIG-c7384736-a75d-5afc-978f-d2f1294409fd"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """TorchServe takes the variable's word for it that there are GPUs, so none is needed."""
    handler = write_tree(tmp_path_factory.mktemp("gpus"), {"handler.py": REPORTER}) / "handler.py"
    with serve(handler, host="torchserve", env={"CUDA_VISIBLE_DEVICES": UUIDS}) as server:
        yield server


def test_workers_keep_the_uuids_of_their_gpus(server):
    assert server.predict(["CUDA_VISIBLE_DEVICES"]) == [UUIDS]


def test_system_metrics_are_collected_beside_a_gpu(server):
    server.wait_for(
        lambda: "nvgpu" in server.log or "MemoryUsed" in server.http.get(server.metrics_url).text,
        "the metric collector",
    )
    assert "nvgpu" not in server.log


def test_a_handlers_log_line_is_in_surehands_format(server):
    server.predict(["PATH"])
    server.wait_for(lambda: "Reading the environment." in server.log, "the line")
    for line in re.findall(r".*Reading the environment", server.log):
        assert re.search(r" handler\[\d+\] INFO ", line)


def test_what_torchserve_prints_as_it_exits_is_in_the_error(tmp_path):
    """Java prints this cause on its standard output, as TorchServe does a fault in its config."""
    java = f'#!/bin/sh\nexec {shutil.which("java")} -Xmx1k "$@"\n'
    write_tree(tmp_path, {"model/handler.py": ECHO, "bin/java": java})
    (tmp_path / "bin/java").chmod(0o700)
    arguments = [tmp_path / "model/handler.py", "--server=torchserve", "--port=0"]
    result = surehand("serve", *arguments, env={"JAVA_HOME": str(tmp_path)})
    assert_plain_error(result, "TorchServe did not start", "Too small maximum heap")
