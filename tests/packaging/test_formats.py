"""Archives of each format version, written out by hand. These must keep opening."""

import json
import zipfile

import pytest
from hypothesis import given
from hypothesis import strategies as st

from support.projects import ECHO, assert_plain_error
from support.servers import HOSTS, REPO, serve, surehand
from support.strategies import json_values
from surehand.adapters.record import parse_metadata
from surehand.core.errors import SetupError
from surehand.core.model_config import ModelConfig, read_model_config
from surehand.packaging.requirements import requirements_of
from surehand.repository.dependencies import Dependencies, missing_requirements
from surehand.torchserve_files.archive import open_for_serving
from surehand.torchserve_files.generator.model_keys import with_torchserve_keys

MANIFEST = {
    "modelName": "old",
    "modelVersion": "1.0",
    "handler": "surehand_entry.py",
    "configFile": "model-config.yaml",
}
RECORD = {
    "format": 1,
    "surehand": "0.1.0",
    "handler_file": "handler/echo.py",
    "handler_class": None,
    "model_dir": "model",
}
FORMAT_1 = {
    "MAR-INF/MANIFEST.json": json.dumps({"runtime": "python", "model": MANIFEST}),
    "surehand.json": json.dumps(RECORD),
    "surehand_entry.py": "from surehand.adapters.torchserve import handle",
    "model-config.yaml": "minWorkers: 1\nmaxWorkers: 1\nsurehand: {max_items: 2}\nhandler: {}",
    "handler/echo.py": ECHO,
}


def zipped(path, files):
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return path


@pytest.mark.parametrize("host", HOSTS)
def test_format_1(tmp_path, host):
    # On the built-in server the installed surehand runs, never the copy that the archive carries.
    carried = {"surehand/__init__.py": "1/0"} if host == "kserve" else {}
    with serve(zipped(tmp_path / "old.mar", FORMAT_1 | carried), host=host) as server:
        assert server.predict(["a"]) == ["a"]
        assert server.v1(["a"] * 3).status_code == 413


@pytest.mark.parametrize(
    ("files", "said"),
    [
        (FORMAT_1 | {"surehand.json": '{"format": 2}'}, "has archive format 2"),
        (FORMAT_1 | {"surehand.json": "["}, "damaged surehand.json"),
        ({"notes.txt": ""}, "not a model archive"),
    ],
)
def test_an_archive_that_cannot_be_read_is_refused_by_name(tmp_path, files, said):
    result = surehand("serve", zipped(tmp_path / "new.mar", files), "--port", "0")
    assert_plain_error(result, "new.mar", said)


@given(json_values, st.integers(0, 700))
def test_any_manifest_record_or_truncation_is_read_or_refused(tmp_path_factory, value, cut):
    path = tmp_path_factory.getbasetemp() / "any.mar"
    for key in MANIFEST:
        manifest = json.dumps({"model": MANIFEST | {key: value}})
        zipped(path, FORMAT_1 | {"MAR-INF/MANIFEST.json": manifest})
        is_unusable = isinstance(value, (list, dict))
        names_a_missing_file = key == "configFile" and value not in (None, "")
        if is_unusable or names_a_missing_file:
            with pytest.raises(SetupError, match=r"any\.mar has no "):
                open_for_serving(path)
        else:
            assert open_for_serving(path).metadata.handler_file == RECORD["handler_file"]
    for key in RECORD:
        content = json.dumps(RECORD | {key: value}).encode()
        if key == "format" and not (isinstance(value, (int, float)) and not value > 1):
            with pytest.raises(SetupError, match=r"archive format|damaged"):
                parse_metadata(content, "a")
        else:
            assert isinstance(parse_metadata(content, "a").model_dir, str)
    path.write_bytes(zipped(path, FORMAT_1).read_bytes()[:cut])
    with pytest.raises(SetupError, match="not a whole zip"):
        open_for_serving(path)


@given(st.binary(max_size=20) | st.text("ab=<>1.;[]@ #-\\\r\n", max_size=20).map(str.encode))
def test_any_requirements_file_is_read_or_refused(tmp_path_factory, content):
    folder = tmp_path_factory.getbasetemp()
    (folder / "requirements.txt").write_bytes(content)
    try:
        lines = requirements_of(Dependencies(), folder).lines
    except SetupError as error:
        assert "requirements.txt" in str(error)  # noqa: PT017
    else:
        assert not any(line.startswith("-") for line in lines)


@pytest.mark.parametrize(
    "encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"]
)
def test_requirements_are_read_however_they_were_saved(tmp_path, encoding):
    content = "--pre\r\n# café\r\nnot-installed>=1\r\n".encode(encoding)
    (tmp_path / "requirements.txt").write_bytes(content)
    assert requirements_of(Dependencies(), tmp_path).lines == ["not-installed>=1"]
    assert missing_requirements(content) == ["not-installed>=1"]


def test_the_plain_recipe_gives_torchserve_what_pack_does():
    recipe = read_model_config(REPO / "config/cpu/model-config.yaml")
    assert recipe.torchserve == with_torchserve_keys(ModelConfig()).torchserve["derivedByPack"]
