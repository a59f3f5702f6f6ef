"""Options, markers and the environment that every test shares."""

import logging
import os
import sys
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

pytest.register_assert_rewrite("support")

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

for variable in [name for name in os.environ if name.startswith("SUREHAND_")]:
    del os.environ[variable]

# These JVMs live for seconds, in which an optimizing compiler costs more than it saves.
os.environ.setdefault("_JAVA_OPTIONS", "-XX:TieredStopAtLevel=1 -XX:+UseSerialGC")
# Tests share the cores, where threads that spin while they wait take turns from those that work.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")


def pytest_addoption(parser):
    parser.addoption("--texts", type=Path, help="sentences for tests/test_real_model.py")
    parser.addoption("--crds", type=Path, help="the folder of KServe's CRDs, for tests/kubernetes")
    parser.addoption("--every-host", action="store_true", help="for `make test-hosts`")


def pytest_configure(config):
    del sys.argv[1:]  # Importing kserve parses the command line, and stops at flags such as --co.
    config.addinivalue_line(
        "markers", "cluster: needs Kubernetes' programs; `make test-cluster` runs these"
    )


def pytest_runtest_setup(item):
    if item.get_closest_marker("cluster") and not item.config.getoption("--crds"):
        stop = pytest.fail if os.environ.get("CI") else pytest.skip
        stop("needs KServe's CRDs: make test-cluster CRDS=FOLDER")
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a GPU")


@pytest.fixture(autouse=True)
def _logs_reach_caplog(monkeypatch):
    """A host that another test ran in this process has turned propagation off."""
    monkeypatch.setattr(logging.getLogger("surehand"), "propagate", True)
