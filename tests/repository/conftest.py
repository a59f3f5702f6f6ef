import pytest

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
