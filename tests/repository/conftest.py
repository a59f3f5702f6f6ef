import pytest

from support.hub import stand_in
from surehand.cli.serve import overrides_from
from surehand.repository.model_repository import ModelRepository, RepositoryOptions


@pytest.fixture
def opened(tmp_path_factory):
    """Returns the sources by key, as `surehand serve` opens them."""

    def opened(source, *assignments, config=None, name=None, **flags):
        overrides = overrides_from(flags, assignments)
        options = RepositoryOptions(str(source), None, name, config, overrides, assignments)
        repository = ModelRepository(options, tmp_path_factory.mktemp("scratch"))
        return {each.key: each for each in repository.open_all().values()}

    return opened


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with stand_in(tmp_path / "hf", monkeypatch) as hub:
        yield hub
