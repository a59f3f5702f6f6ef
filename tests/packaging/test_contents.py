"""What `pack` does with links, and with what an earlier `pack` wrote."""

import zipfile

import pytest
from typer.testing import CliRunner

from support.projects import ECHO, write_tree
from surehand.cli.main import app
from surehand.core.errors import SetupError


@pytest.fixture
def project(tmp_path):
    write_tree(tmp_path, {"home/private.txt": "x", "home/project/handler.py": ECHO})
    return tmp_path / "home/project"


def pack(project, *flags, out="../../out"):
    """Returns what it printed, and the content of each of the model's files."""
    arguments = ["pack", str(project), "--name=m", f"--out={project / out}", "--no-trial", *flags]
    result = CliRunner().invoke(app, arguments, catch_exceptions=False)
    with zipfile.ZipFile(project / out / "model-store/m.mar") as archive:
        names = [name for name in archive.namelist() if name.startswith("model/")]
        return result.output, {name.removeprefix("model/"): archive.read(name) for name in names}


@pytest.mark.parametrize(
    ("link", "target", "said"),
    [
        ("a", "a", "a is part of a loop of links"),
        ("up", "..", "up is a link to .*home, a folder above it.*--keep up"),
        ("deep/up", "../..", "a folder above it"),
        ("gone", "nowhere", "gone is a link to nothing"),
    ],
)
def test_a_link_that_cannot_be_packed_is_named(project, link, target, said):
    (project / "deep").mkdir()
    (project / link).symlink_to(target)
    with pytest.raises(SetupError, match=said):
        pack(project)


def test_links_out_of_the_folder_are_followed_and_announced(project, tmp_path):
    write_tree(tmp_path, {"blobs/1f": "config", "blobs/2e": "weights", "data/words.txt": "words"})
    links = {
        "config.json": "../../blobs/1f",  # As in a snapshot in Hugging Face's cache.
        "model.bin": "../../blobs/2e",
        "data": tmp_path / "data",
        "same.py": "handler.py",
        ".hidden": ".hidden",
        "requirements.txt": "requirements.txt",
    }
    for link, target in links.items():
        (project / link).symlink_to(target)
    output, files = pack(project)
    assert [line for line in output.splitlines() if line.startswith("Following")] == [
        f"Following 'config.json' and 1 more link out of the folder, into '{tmp_path}/blobs'.",
        f"Following 'data' out of the folder, into '{tmp_path}/data'.",
    ]
    assert (files["model.bin"], files["data/words.txt"]) == (b"weights", b"words")


def test_a_link_neither_packs_its_own_folder_twice_nor_renames_a_secret(project, tmp_path):
    write_tree(tmp_path, {".env": "TOKEN=abc"})
    (project / "me").symlink_to(".")
    (project / "notes.txt").symlink_to(tmp_path / ".env")
    output, files = pack(project)
    assert (set(files), "'notes.txt': a link to a secret" in output) == ({"handler.py"}, True)


def test_a_folder_above_is_packed_when_asked_for(project):
    (project / "up").symlink_to("..")
    output, files = pack(project, "--keep", "up")
    assert (files["up/private.txt"], "Following 'up'" in output) == (b"x", True)


def test_an_earlier_output_is_left_out(project):
    earlier = ["model-store/a.mar", "model-store/b.tar.gz", "config/config.properties"]
    earlier += ["config/config.properties.new", "notes.txt"]
    write_tree(project / "dist", dict.fromkeys(earlier, ""))
    write_tree(project, {"config/config.properties": "the handler's own"})
    output, files = pack(project)
    assert set(files) == {"handler.py", "dist/notes.txt", "config/config.properties"}
    assert "'dist/model-store': an earlier output of pack" in output
