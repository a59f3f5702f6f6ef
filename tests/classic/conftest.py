"""One store on both servers, which these tests share."""

import pytest

from classic.managed import managed_pair
from classic.stores import main_store, on_both, save_network


@pytest.fixture(scope="package")
def network(tmp_path_factory):
    folder = tmp_path_factory.mktemp("network")
    save_network(folder)
    return folder


@pytest.fixture(scope="package")
def pair(tmp_path_factory, network):
    folder = tmp_path_factory.mktemp("classic")
    with on_both(folder, main_store(folder, network), last="metered") as servers:
        yield servers


@pytest.fixture(scope="package")
def managed(tmp_path_factory):
    with managed_pair(tmp_path_factory.mktemp("managed")) as servers:
        yield servers
