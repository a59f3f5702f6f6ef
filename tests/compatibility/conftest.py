"""Every test here runs once for each release."""

import pytest

from .releases import COMMITS, extract_packed


@pytest.fixture(scope="package", params=COMMITS)
def commit(request):
    return request.param


@pytest.fixture
def old_archive(commit, tmp_path):
    """An archive that the release packed, in the folder that its `pack` wrote."""
    return extract_packed(commit, tmp_path / "dist")
