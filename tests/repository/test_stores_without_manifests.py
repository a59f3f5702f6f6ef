"""A store whose models have no manifest, which TorchServe runs with `default_service_handler`."""

import pytest

from support.projects import write_tree
from support.sagemaker import tarball
from surehand.core.errors import SetupError

HANDLER = "default_service_handler=service:handle\n"


@pytest.fixture
def store(tmp_path):
    files = {"a/weights.bin": "", "b/weights.bin": "", ".hidden/x": "", "notes.txt": ""}
    files["config/log4j2.xml"] = ""
    return write_tree(tmp_path / "store", files)


def config(store, text):
    return write_tree(store.parent, {"ts.properties": text}) / "ts.properties"


@pytest.mark.parametrize(
    ("load_models", "names"),
    [("all", ["a", "b"]), ("", ["a", "b"]), ("b", ["b"]), ("news=a", ["news"])],
)
def test_the_config_says_which_folders_are_models(opened, store, load_models, names):
    sources = opened(store, config=config(store, f"{HANDLER}load_models={load_models}"))
    handlers = {name: source.classic.handler for name, source in sources.items()}
    assert handlers == dict.fromkeys(names, "service:handle")


def test_a_tarball_is_a_model_too(opened, store):
    tarball(store / "a", store / "c.tar.gz", prefix="c/")
    assert sorted(opened(store, config=config(store, HANDLER))) == ["a", "b", "c_tar_gz"]


def test_an_empty_store_serves_a_folder_that_the_config_names(opened, store, tmp_path):
    (tmp_path / "empty").mkdir()
    file = config(store, f"{HANDLER}load_models=model={store / 'a'}")
    assert opened(tmp_path / "empty", config=file)["model"].archive.path == store / "a"


def test_a_folder_with_no_handler_is_refused(opened, store):
    with pytest.raises(SetupError, match=r"a has no MAR-INF/MANIFEST\.json"):
        opened(store, config=config(store, "load_models=a"))
