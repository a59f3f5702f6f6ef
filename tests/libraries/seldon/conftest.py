"""The probe handler under the real Seldon wrapper, on REST and gRPC."""

import shutil

import pytest

from support.probes import PROBE
from support.seldon import INSTALLED, over_grpc, seldon

GLUE = 'from surehand import SeldonModel\n\nModel = SeldonModel("code/probe.py:Probe", "weights")\n'


@pytest.fixture(scope="session")
def project(tmp_path_factory):
    """Makes a folder with the probe, a model folder, a config and the glue."""

    def make(config=""):
        folder = tmp_path_factory.mktemp("project")
        for name in ("code", "weights"):
            (folder / name).mkdir()
        shutil.copy(PROBE, folder / "code")
        (folder / "Model.py").write_text(GLUE)
        options = f"loads: {folder / 'loads'}, sabotage: {folder / 'sabotage'}"
        (folder / "code/model-config.yaml").write_text(f"handler: {{{options}}}\n{config}")
        return folder

    return make


@pytest.fixture(scope="session")
def rest(project):
    folder = project("surehand: {max_body_bytes: 1MB}")
    flags = ("--workers", 2, "--threads", 64, "--grpc-threads", 64)
    with seldon(folder, "Model", *flags, env=INSTALLED) as server:
        server.folder = folder
        yield server


@pytest.fixture(scope="session")
def grpc(rest):
    with over_grpc(rest) as server:
        yield server


@pytest.fixture(params=["rest", "grpc"])
def server(request):
    return request.getfixturevalue(request.param)
