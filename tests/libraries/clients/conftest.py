"""The servers for the clients' tests.

Nothing here may import kserve: its protobuf messages have the same names as tritonclient's.
"""

import pytest
from check.samples import archive

from support import tabular_models
from support.servers import REPO, pack, serve

ECHO = REPO / "tests/libraries/clients/echo.py"


@pytest.fixture(scope="session")
def built_in():
    with serve(ECHO) as server:
        yield server


@pytest.fixture(scope="session")
def torchserve():
    with serve(ECHO, host="torchserve") as server:
        yield server


@pytest.fixture(scope="session")
def typed(tmp_path_factory):
    """One server with an API key, for each handler in typed/, an ONNX model and a classic one."""
    store, packed = tmp_path_factory.mktemp("store"), tmp_path_factory.mktemp("packed")
    for path in ECHO.with_name("typed").glob("*.py"):
        archive(store / f"{path.stem}.mar", handler=path.read_text())
    archive(store / "classic.mar", files={"torch.py": "class Tensor: ..."})
    tabular_models.onnx_model(packed)
    pack(packed, tmp_path_factory.mktemp("out"), name="onnx").rename(store / "onnx.mar")
    with serve(store, env={"SUREHAND_API_KEY": "the-key"}) as server:
        server.key = "the-key"
        server.http.headers["authorization"] = f"Bearer {server.key}"
        server.wait_for(lambda: server.log.count("Serving ") == 7, "every model to load")
        yield server
