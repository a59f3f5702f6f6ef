"""The servers that these tests share. All fixtures that take `archive` serve the same file."""

import zipfile

import pytest

from support import seldon as seldon_core
from support.mms import stock_mms
from support.probes import PROBE, own_model_server
from support.servers import pack, plain_archive, serve, stock_torchserve

SETTINGS = {"max_items": 5000, "max_body_bytes": "20MB"}


@pytest.fixture(scope="package")
def archive(tmp_path_factory, pytestconfig):
    handler, settings = PROBE, SETTINGS
    if pytestconfig.getoption("--every-host"):
        handler = PROBE.with_name("typed_probe.py")
        settings = {**SETTINGS, "timeout": 20, "chunk_timeout": 10}  # One test waits for both.
    flags = [f"--set={key}={value}" for key, value in settings.items()]
    return pack(handler, tmp_path_factory.mktemp("packed"), *flags)


@pytest.fixture(scope="package")
def built_in(archive, tmp_path_factory):
    folder = tmp_path_factory.mktemp("built_in")
    with serve(archive, "--set", f"handler.loads={folder / 'loads'}") as server:
        server.folder = folder
        yield server


@pytest.fixture(scope="package")
def torchserve(archive):
    """Stock TorchServe, started from the config.properties that `pack` wrote."""
    properties = (archive.parents[1] / "config/config.properties").read_text()
    with stock_torchserve(archive.parent, "model", properties) as server:
        yield server


@pytest.fixture(scope="package")
def mms(archive):
    with stock_mms(archive) as server:
        yield server


@pytest.fixture(scope="package")
def seldon(archive, tmp_path_factory):
    folder = tmp_path_factory.mktemp("seldon")
    with zipfile.ZipFile(archive) as files:
        files.extractall(folder)
    threads = ("--threads", 64, "--grpc-threads", 64)
    with seldon_core.seldon(folder, "surehand.SeldonModel", *threads) as server:
        yield server


@pytest.fixture(scope="package")
def seldon_grpc(seldon):
    with seldon_core.over_grpc(seldon) as server:
        yield server


@pytest.fixture(scope="package")
def plain_torchserve(tmp_path_factory):
    """A `torch-model-archiver` archive, on a TorchServe that decodes bodies, as is its default."""
    folder = tmp_path_factory.mktemp("plain")
    config = folder / "model-config.yaml"
    config.write_text(
        f"{{minWorkers: 1, maxWorkers: 1, batchSize: 16, maxBatchDelay: 20, surehand: {SETTINGS}}}"
    )
    plain_archive(PROBE, folder / "store", "--config-file", config)
    properties = "load_models=all\nmax_request_size=30000000\n"
    properties += "metrics_mode=prometheus\nmodel_metrics_auto_detect=true"
    with stock_torchserve(folder / "store", "model", properties) as server:
        yield server


@pytest.fixture(scope="package")
def kserve_model(tmp_path_factory):
    """`KServeModel` under the `ModelServer` of KServe's Python library."""
    with own_model_server(tmp_path_factory.mktemp("own"), workers=1) as server:
        yield server


@pytest.fixture(params=["built_in", "torchserve", "plain_torchserve", "kserve_model"])
def server(request):
    return request.getfixturevalue(request.param)
