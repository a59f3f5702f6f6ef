"""What `serve` makes of a SageMaker model and its variables, before any worker starts."""

import json

import pytest

from classic.stores import HANDLERS, archive
from support.projects import ECHO, write_tree
from support.sagemaker import greeter, tarball
from surehand.core.errors import SetupError
from surehand.repository import storage
from surehand.repository.model_repository import ModelRepository, RepositoryOptions
from surehand.repository.sagemaker_settings import HANDLER
from surehand.repository.sources import open_source

CLASSIFIER = {
    "config.json": json.dumps({"architectures": ["BertForSequenceClassification"]}),
    "model.safetensors": "",
}


def files_in(folder):
    paths = (path for path in folder.resolve().rglob("*") if path.is_file())
    return {str(path.relative_to(folder.resolve())): path.read_bytes() for path in paths}


@pytest.mark.parametrize("prefix", ["", "./", "wrapped/"])
def test_a_tarball_unpacks_to_the_folder_that_was_packed(opened, tmp_path, prefix):
    folder = greeter(tmp_path / "folder", **{"inference.py": "another file of that name"})
    source = opened(tarball(folder, tmp_path / "model.tar.gz", prefix))["model"]
    source.unpack()
    assert source.classic.handler == HANDLER
    assert files_in(source.root) == files_in(folder)


@pytest.mark.parametrize("more", [{}, CLASSIFIER, {"handler.py": "class EndpointHandler: ..."}])
def test_a_folder_is_served_where_it_is(opened, tmp_path, more):
    folder = write_tree(tmp_path / "my news", {"code/inference.py": "", **more})
    source = opened(folder)["my_news"]
    source.unpack()
    assert source.classic.handler == HANDLER
    assert source.root.samefile(folder)


def test_a_download_that_holds_only_code_keeps_that_folder(opened, tmp_path, monkeypatch):
    def download(url, shown, folder):
        write_tree(folder, {"code/inference.py": ""})

    monkeypatch.setattr(storage, "check_installed", lambda *_: None)
    monkeypatch.setattr(storage, "_download", download)
    assert opened("http://127.0.0.1/model.tar.gz")["model"].classic.handler == HANDLER


def test_a_change_to_the_script_is_seen_but_not_what_python_writes(tmp_path):
    folder = greeter(tmp_path / "news")
    repository = ModelRepository(RepositoryOptions(str(folder), watch=True), tmp_path)
    before = repository.fingerprint()
    write_tree(folder, {"code/__pycache__/inference.cpython-311.pyc": ""})
    assert repository.fingerprint() == before
    write_tree(folder, {"code/phrases.py": "END = '...'"})
    assert repository.fingerprint() != before


@pytest.mark.parametrize("store", [".", "model-store"])
def test_archives_beside_the_script_win(opened, tmp_path, store):
    folder = greeter(tmp_path / "news")
    (folder / store).mkdir(exist_ok=True)
    archive(folder / store, "packed", HANDLERS / "echo.py")
    assert list(opened(folder)) == ["packed"]


def test_a_surehand_handler_beside_the_script_wins(opened, tmp_path):
    assert not opened(greeter(tmp_path / "news", **{"handler.py": ECHO}))["news"].classic


def test_a_folder_for_a_ready_made_handler_can_still_be_packed_or_keep_its_config(opened, tmp_path):
    folder = write_tree(tmp_path / "news", {"code/inference.py": "", **CLASSIFIER})
    as_for_pack = open_source(str(folder), None, None, [], tmp_path)
    assert (as_for_pack.classic, as_for_pack.handler.class_name) == (None, "TextClassifier")
    write_tree(folder, {"model-config.yaml": "surehand: {workers: 1}"})
    assert opened(folder)["news"].handler.class_name == "TextClassifier"


@pytest.mark.parametrize(
    ("files", "program", "is_sagemaker"),
    [
        ({"code/serve.py": "", **CLASSIFIER}, "serve.py", True),
        ({"code/serve.py": "", **CLASSIFIER}, "", False),
        ({"inference.py": "", **CLASSIFIER}, "", True),
        ({"inference.py": "", **CLASSIFIER}, None, False),
        ({"model.pth": ""}, "", True),
        ({"scaler.pt": "", **CLASSIFIER}, "", False),
    ],
)
def test_other_layouts_need_the_variable(
    opened, tmp_path, monkeypatch, files, program, is_sagemaker
):
    if program is not None:
        monkeypatch.setenv("SAGEMAKER_PROGRAM", program)
    assert bool(opened(write_tree(tmp_path / "m", files))["m"].classic) == is_sagemaker


@pytest.mark.parametrize("is_mounted", [False, True])
def test_a_strangers_script_is_not_run(hub, tmp_path, is_mounted):
    def open_untrusted(name, files):
        hub.push(f"acme/{name}", files)
        text = str(write_tree(tmp_path / name, files)) if is_mounted else f"acme/{name}"
        repository = ModelRepository(RepositoryOptions(text, untrusted=is_mounted), tmp_path)
        return next(iter(repository.open_all().values()))

    source = open_untrusted("both", {"code/inference.py": "", **CLASSIFIER})
    assert (source.classic, source.handler.class_name) == (None, "TextClassifier")
    with pytest.raises(SetupError):
        open_untrusted("script", {"code/inference.py": ""})


def test_an_untrusted_tarball_is_refused(tmp_path):
    path = tarball(greeter(tmp_path / "folder"), tmp_path / "model.tar.gz")
    with pytest.raises(SetupError, match="is not a folder"):
        ModelRepository(RepositoryOptions(str(path), untrusted=True), tmp_path).open_all()


SERVER_WIDE = {"SAGEMAKER_MODEL_SERVER_WORKERS": "3", "SAGEMAKER_MODEL_SERVER_TIMEOUT": " 9 "}


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({}, {"workers": None, "chunk_timeout": 60, "max_batch_size": 1}),
        ({"SAGEMAKER_MODEL_SERVER_WORKERS": "", "TS_MAX_REQUEST_SIZE": ""}, {"workers": None}),
        (SERVER_WIDE, {"workers": 3, "chunk_timeout": 9}),
        ({**SERVER_WIDE, "TS_DEFAULT_RESPONSE_TIMEOUT": "7"}, {"workers": 3, "chunk_timeout": 7}),
        (
            {**SERVER_WIDE, "SAGEMAKER_TS_BATCH_SIZE": "4"},
            {"workers": 1, "chunk_timeout": 60, "max_batch_size": 4},
        ),
        (
            {"SAGEMAKER_TS_MIN_WORKERS": "2", "SAGEMAKER_TS_RESPONSE_TIMEOUT": "5"},
            {"workers": 2, "chunk_timeout": 5},
        ),
        ({"TS_MAX_REQUEST_SIZE": "100000000"}, {"max_body_bytes": 100_000_000}),
    ],
)
def test_the_variables_become_settings(opened, tmp_path, monkeypatch, variables, expected):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    settings = opened(greeter(tmp_path / "m"))["m"].config.settings
    assert {name: getattr(settings, name) for name in expected} == expected


def test_flags_and_a_config_win_over_the_variables(opened, tmp_path, monkeypatch):
    for name, value in SERVER_WIDE.items():
        monkeypatch.setenv(name, value)
    config = write_tree(tmp_path, {"a.properties": "default_response_timeout=4"}) / "a.properties"
    settings = opened(greeter(tmp_path / "m"), config=config, workers="2")["m"].config.settings
    assert (settings.workers, settings.chunk_timeout) == (2, 4)


@pytest.mark.parametrize(
    "name", ["SAGEMAKER_MODEL_SERVER_TIMEOUT", "SAGEMAKER_TS_BATCH_SIZE", "TS_MAX_REQUEST_SIZE"]
)
def test_a_variable_that_is_no_number_is_named(opened, tmp_path, monkeypatch, name):
    monkeypatch.setenv(name, "6MB")
    with pytest.raises(SetupError, match=f'{name} must be .*, not "6MB"'):
        opened(greeter(tmp_path / "m"))


def test_missing_requirements_are_named(opened, tmp_path, caplog):
    opened(greeter(tmp_path / "m", **{"code/requirements.txt": "numpy\r\nabsent-library>=2\r\n"}))
    assert "runs no pip, and m requires absent-library>=2. Install" in caplog.text
