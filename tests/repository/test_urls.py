"""What is said about a URL before any download. tests/libraries/storage has the downloads."""

import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from surehand.core.errors import SetupError
from surehand.repository.model_repository import ModelRepository, RepositoryOptions
from surehand.repository.urls import redacted


@pytest.fixture(autouse=True)
def _without_kserve_storage(monkeypatch):
    monkeypatch.setitem(sys.modules, "kserve_storage", None)


@pytest.mark.parametrize(
    ("url", "said"),
    [
        ("s3://models/news", "pip install kserve-storage"),
        ("ftp://me:hush@localhost/news.mar", 'cannot download from "ftp://"'),
        ("s3://key:hush@models/news", "Credentials go in the environment"),
        ("s3://key:hush/hush@models/news", "percent-encode"),
        ("https://[::1/news.mar?hush", "host or port is not valid"),
        ("gs://", "Write gs://BUCKET/PATH"),
        ("https://localhost?hush", "Write https://HOST/FILE"),
        ("https://huggingface.co/acme/news/resolve/main/model.pkl", "hf://OWNER/MODEL"),
    ],
)
def test_a_url_that_cannot_be_downloaded(opened, url, said):
    with pytest.raises(SetupError, match=said) as caught:
        opened(url)
    assert "hush" not in str(caught.value)


def test_a_url_cannot_be_watched(tmp_path):
    with pytest.raises(SetupError, match="--watch cannot see changes at a URL"):
        ModelRepository(RepositoryOptions("s3://models/news", watch=True), tmp_path)


@given(st.text("a:@%=&'", max_size=9), st.text("a:@%=&'/?", max_size=9))
def test_no_login_or_query_is_shown(login, query):
    text = f"Failed at https://{login}@localhost/a@b.mar?{query}x and stopped. Why?"
    assert redacted(text) == "Failed at https://localhost/a@b.mar and stopped. Why?"
