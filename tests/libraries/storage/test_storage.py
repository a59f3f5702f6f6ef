"""A SOURCE at a URL, downloaded by the real kserve-storage."""

import shutil
import signal
import zipfile
from pathlib import Path

import pytest

from support.mounts import with_small_disk
from support.projects import ECHO, assert_plain_error, write_tree
from support.servers import SUREHAND, is_running, pack, running, serve, surehand, wait_for
from surehand.cli.ports import free_ports
from surehand.core.errors import SetupError
from surehand.repository.sources import open_source
from surehand.repository.storage import local_path

READER = """
from surehand import Handler

class Reader(Handler):
    def load(self, model_dir, device):
        return (model_dir / "part/weights.txt").read_text()

    def predict(self, texts: list[str]):
        return [self.model for _ in texts]
"""


@pytest.fixture(scope="module")
def archive(tmp_path_factory):
    folder = write_tree(tmp_path_factory.mktemp("echo"), {"echo.py": ECHO})
    return pack(folder / "echo.py", folder / "dist", "--no-trial", name="echo")


def contents(folder):
    files = (path for path in Path(folder).rglob("*") if path.is_file())
    return {str(path.relative_to(folder)): path.read_bytes() for path in files}


def test_a_store_is_served_and_nothing_is_left_behind(upload, archive, tmp_path):
    upload("dist/", contents(archive.parents[1]))
    with serve("s3://models/dist", env={"TMPDIR": str(tmp_path)}) as server:
        assert (server.name, server.predict(["a"])) == ("echo", ["a"])
        assert "Downloading s3://models/dist." in server.log
    assert list(tmp_path.iterdir()) == []


def test_a_model_folder_is_served_with_a_ready_made_handler(upload):
    from support.huggingface_models import TEXTS, close_to, pipeline, text_model

    folder = text_model("BertForSequenceClassification")
    upload("team/news/", contents(folder))
    with serve("s3://models/team/news/") as server:
        assert server.name == "news"
        assert server.predict(TEXTS) == close_to(pipeline("text-classification", folder)(TEXTS))


@pytest.mark.parametrize("url", ["s3://models/v1", "S3://models/v1/"])
def test_keys_that_only_start_alike_are_not_downloaded(upload, tmp_path, url):
    upload("", {"v1/a.txt": b"one", "v10/a.txt": b"ten", "v1.mar": b"archive"})
    assert contents(local_path(url, tmp_path)) == {"a.txt": b"one"}


def test_one_archive_and_one_model_file(upload, archive, tmp_path):
    upload("one/", {"echo.mar": archive.read_bytes(), "echo.mar.old": b"x", "iris.joblib": b"x"})
    assert open_source("s3://models/one/echo.mar", None, None, [], tmp_path).name == "echo"
    folder = Path(local_path("s3://models/one/iris.joblib", tmp_path))
    assert (folder.name, contents(folder)) == ("iris", {"iris.joblib": b"x"})


def test_pack_takes_a_url_as_the_model_dir(upload, tmp_path):
    upload("reader/", {"part/weights.txt": b"from s3"})
    handler = write_tree(tmp_path / "code", {"reader.py": READER}) / "reader.py"
    with zipfile.ZipFile(pack(handler, tmp_path, "--model-dir", "s3://models/reader")) as packed:
        assert packed.read("model/part/weights.txt") == b"from s3"


def test_a_reload_does_not_download_the_model_dir_again(upload, tmp_path):
    upload("watched/", {"part/weights.txt": b"from s3"})
    handler = write_tree(tmp_path, {"reader.py": READER}) / "reader.py"
    with serve(handler, "--model-dir", "s3://models/watched", "--watch") as server:
        handler.write_text(READER.replace("[self.model", "[self.model.upper()"))
        server.wait_for(lambda: server.predict(["a"]) == ["FROM S3"], "the new version")
        assert server.log.count("Downloading") == 1


@pytest.mark.parametrize(
    ("url", "variables", "said"),
    [
        ("s3://models/ther", {}, "the bucket has no file or folder at that path"),
        ("s3://other/there", {}, "there is no such bucket"),
        ("s3://models/there", {"AWS_SECRET_ACCESS_KEY": "wrong"}, "denied.*AWS_SECRET_ACCESS_KEY"),
        (
            "s3://models/there",
            {"AWS_ACCESS_KEY_ID": "", "AWS_SECRET_ACCESS_KEY": ""},
            "Set AWS_ACCESS_KEY_ID",
        ),
    ],
)
def test_why_s3_failed(upload, tmp_path, monkeypatch, url, variables, said):
    upload("there/", {"a.txt": b"a"})
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(SetupError, match=f"^Cannot download {url}: .*{said}"):
        local_path(url, tmp_path)


def test_an_s3_server_that_is_down(tmp_path, monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL", "http://127.0.0.1:{}".format(*free_ports(1)))
    with pytest.raises(SetupError, match="Could not connect to the endpoint"):
        local_path("s3://models/there", tmp_path)


def test_a_full_disk(upload, tmp_path):
    upload("large/", {"weights.bin": bytes(3_000_000)})
    command = with_small_disk(tmp_path, 1)
    result = surehand("serve", "s3://models/large", "--port", "0", command=command)
    assert_plain_error(result, "the disk is full", "TMPDIR")


def test_googles_storage(google_files, archive, tmp_path):
    google_files |= {"v1/a/b.txt": b"one", "v10/b.txt": b"ten", "echo.mar": archive.read_bytes()}
    assert contents(local_path("gs://models/v1", tmp_path)) == {"a/b.txt": b"one"}
    assert open_source("gs://models/echo.mar", None, None, [], tmp_path).name == "echo"
    with pytest.raises(SetupError, match="no such bucket, or it has no file or folder"):
        local_path("gs://models/v2", tmp_path)


def signed(web, path):
    return f"{web.url}/{path}?signature=hush".replace("://", "://me:hush@")


def test_only_an_allowed_url_is_registered_and_its_download_goes_with_it(web, archive, tmp_path):
    write_tree(web.folder, dict.fromkeys(["ours/echo.mar", "other.mar"], archive.read_bytes()))
    files = {
        "config.properties": f"allowed_urls={web.url}/ours/.*",
        "store/.keep": "",
        "t/.keep": "",
    }
    write_tree(tmp_path, files)
    flags = ["--enable-model-api", "--config", tmp_path / "config.properties"]
    with serve(tmp_path / "store", *flags, env={"TMPDIR": str(tmp_path / "t")}) as server:
        statuses = [
            server.post(f"/models?initial_workers=1&url={web.url}/{path}").status_code
            for path in (
                "other.mar",
                "ours/%252e%252e/other.mar",
                "ours/absent.mar",
                "ours/echo.mar",
            )
        ]
        assert statuses == [404, 404, 400, 200]
        assert server.post("/predictions/echo", json=["a"]).json() == ["a"]
        assert len(list(tmp_path.glob("t/**/*.mar"))) == 1
        server.http.delete(f"{server.url}/models/echo").raise_for_status()
        assert not list(tmp_path.glob("t/**/*.mar"))


def test_a_signed_url_is_served_and_its_secrets_are_not_shown(web, archive):
    # kserve-storage alone would try to clone a URL with ".git" in it.
    write_tree(web.folder, {"acme.github.io/echo.mar": archive.read_bytes()})
    with serve(signed(web, "acme.github.io/echo.mar")) as server:
        assert (server.name, server.predict(["a"])) == ("echo", ["a"])
        assert "hush" not in server.log


@pytest.mark.parametrize(("kind", "inside"), [("zip", "."), ("tar", "export")])
def test_a_packed_folder_is_unpacked_and_named_after_the_url(web, tmp_path, kind, inside):
    write_tree(tmp_path / "files" / inside, {"handler.py": ECHO})
    file = Path(shutil.make_archive(web.folder / "news", kind, tmp_path / "files"))
    source = open_source(signed(web, file.name), None, None, [], tmp_path)
    assert (source.name, source.handler.path.read_text()) == ("news", ECHO)


@pytest.mark.parametrize(
    ("path", "fault", "said"),
    [
        ("missing.mar", None, "not found"),
        ("page.html", None, "with the Content-Type 'application/octet-stream'"),
        ("folder/", None, "cannot list a folder"),
        ("echo.mar", "certificate", "certificate verify failed"),
        ("echo.mar", "cut short", "IncompleteRead"),
    ],
)
def test_why_https_failed(web, monkeypatch, path, fault, said):
    write_tree(web.folder, {"page.html": "<p>Log in", "echo.mar": bytes(100)})
    web.cuts_short = fault == "cut short"
    if fault == "certificate":
        monkeypatch.delenv("REQUESTS_CA_BUNDLE")
    result = surehand("serve", signed(web, path), "--port", "0")
    assert_plain_error(result, f"Cannot download {web.url}/{path}: ", said)
    assert "hush" not in result.stdout


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGKILL])
def test_a_slow_download_shows_progress_and_ends_with_the_command(web, tmp_path, stop):
    write_tree(web.folder, {"echo.mar": bytes(4_200_000)})
    web.go_on.clear()
    (temporary := tmp_path / "tmp").mkdir()
    command = [*SUREHAND, "serve", f"{web.url}/echo.mar", "--port", "0"]
    with running(command, env={"TMPDIR": str(temporary)}) as server:
        server.wait_for(lambda: "(2.1 MB so far)" in server.log, "a line of progress")
        children = server.descendants()
        server.process.send_signal(stop)
        server.process.wait()
        wait_for(lambda: children and not any(map(is_running, children)), "the download to end")
    assert stop == signal.SIGKILL or list(temporary.iterdir()) == []
