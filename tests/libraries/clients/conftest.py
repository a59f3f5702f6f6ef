"""The servers for the clients' tests.

Nothing here may import kserve: its protobuf messages have the same names as tritonclient's.
"""

import pytest

from support.servers import REPO, serve

ECHO = REPO / "tests/libraries/clients/echo.py"


@pytest.fixture(scope="session")
def built_in():
    with serve(ECHO) as server:
        yield server


@pytest.fixture(scope="session")
def torchserve():
    with serve(ECHO, host="torchserve") as server:
        yield server
