"""The servers that these tests share. All but the last run one and the same archive."""

import pytest

from support.probes import PROBE, own_model_server
from support.servers import pack, plain_archive, serve, stock_torchserve

SETTINGS = {"max_items": 5000, "max_body_bytes": "20MB"}


@pytest.fixture(scope="package")
def archive(tmp_path_factory):
    flags = [f"--set={key}={value}" for key, value in SETTINGS.items()]
    return pack(PROBE, tmp_path_factory.mktemp("packed"), *flags)


@pytest.fixture(scope="package")
def kserve(archive, tmp_path_factory):
    folder = tmp_path_factory.mktemp("kserve")
    with serve(archive, "--set", f"handler.loads={folder / 'loads'}") as server:
        server.folder = folder
        yield server


@pytest.fixture(scope="package")
def torchserve(archive):
    """Started as a person would, from the config.properties that `pack` wrote."""
    properties = (archive.parents[1] / "config/config.properties").read_text()
    with stock_torchserve(archive.parent, "model", properties) as server:
        yield server


@pytest.fixture(scope="package")
def plain_torchserve(tmp_path_factory):
    """An archive from the archiver alone, on a TorchServe that decodes bodies, as by default."""
    folder = tmp_path_factory.mktemp("plain")
    config = folder / "model-config.yaml"
    config.write_text(
        f"{{minWorkers: 1, maxWorkers: 1, batchSize: 16, maxBatchDelay: 20, surehand: {SETTINGS}}}"
    )
    plain_archive(PROBE, folder / "store", "--config-file", config)
    with stock_torchserve(
        folder / "store", "model", "load_models=all\nmax_request_size=30000000"
    ) as server:
        yield server


@pytest.fixture(scope="package")
def own_kserve(tmp_path_factory):
    with own_model_server(tmp_path_factory.mktemp("own"), workers=1) as server:
        yield server


@pytest.fixture(params=["kserve", "torchserve", "plain_torchserve", "own_kserve"])
def server(request):
    return request.getfixturevalue(request.param)
