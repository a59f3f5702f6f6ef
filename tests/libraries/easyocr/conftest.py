import pytest

from support.easyocr_models import save_weights


@pytest.fixture(scope="session")
def weights_dir(tmp_path_factory):
    return save_weights(tmp_path_factory.mktemp("weights"))
