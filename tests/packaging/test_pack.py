import json
import os
import zipfile
from importlib import metadata

import javaproperties
import pytest
import yaml

from support.projects import ECHO, assert_plain_error, write_tree
from support.servers import HOSTS, pack, serve, surehand

HANDLER = """
from pathlib import Path

import yaml
from shouting import shout
from surehand import Handler

class Greeter(Handler):
    examples = ["you"]

    def load(self, model_dir, device):
        from text.marks import END
        self.end = END
        self.opening = Path("opening.txt").read_text() + self.options.get("data", "")
        return (model_dir / "deep/er/word.txt").read_text()

    def predict(self, names: list[str]):
        return [shout(f"{self.opening}{self.model} {name}{self.end}") for name in names]
"""
CODE = {
    "greeter.py": HANDLER,
    "shouting.py": "from volume import loud as shout",
    "volume.py": "loud = str.upper",
    "text/marks.py": "END = '!'",
    "opening.txt": "oh, ",
}
KEY = "-----BEGIN " + "PRIVATE KEY-----\nAAAA\n"
UNWANTED = {
    ".env": "A=1",
    "deep/prod.env": "A=1",
    ".git/config": "",
    "server.pem": KEY,
    "gcp.json": json.dumps({"private_key": KEY}),
    "deep/optimizer.pt": "",
    "checkpoint-500/model.bin": "",
    "env/pyvenv.cfg": "",
    "old.mar": "",
    "unzipped/MAR-INF/MANIFEST.json": "{}",
    "deep/scaler.pt": "",
    "credentials.py": "",
    "pip.txt": "--extra-index-url https://bob:password@localhost",
}
MODEL = {
    "hf_tokenizer/vocab.txt": "",
    "features/scaler.pt": "",
    "wanted.key": "",
    "deep/er/word.txt": "hello",
    "config.json": "{}",
    "tokenizer.json": "{}",
    "json.py": "1/0",
}


def members(archive):
    with zipfile.ZipFile(archive) as opened:
        return {each.filename: opened.read(each) for each in opened.infolist()}


def snapshot_in(out):
    properties = javaproperties.loads((out / "config/config.properties").read_bytes())
    return json.loads(properties["model_snapshot"])


@pytest.fixture(scope="module")
def packed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("packing") / "odd, [name] é"
    code = write_tree(
        folder / "code", {**CODE, "unrelated.py": "", "data/customers.csv": "", ".env": ""}
    )
    model = write_tree(folder / "weights", {**MODEL, **UNWANTED})
    os.utime(model / "config.json", (0, 0))
    (model / "deep/loop").symlink_to(model / "deep")
    bystander = write_tree(folder / "tmp", {"greeter/mine.txt": "mine"})
    flags = ["--model-dir", model, "--version", "2.1", "--keep", "wanted.*", "--set", "workers=2"]
    return pack(
        code / "greeter.py", folder / "out", *flags, name="greeter", env={"TMPDIR": str(bystander)}
    )


def test_the_archive_holds_what_the_handler_needs_and_nothing_else(packed):
    names = {name for name in members(packed) if name.startswith(("model/", "handler/"))}
    assert names == {f"handler/{name}" for name in CODE} | {f"model/{name}" for name in MODEL}
    with zipfile.ZipFile(packed) as opened:
        assert {each.compress_type for each in opened.infolist()} == {zipfile.ZIP_STORED}


def test_packing_leaves_only_its_two_files_and_harms_no_other(packed):
    out = packed.parents[1]
    assert {path for path in out.rglob("*") if path.is_file()} == {
        packed,
        out / "config/config.properties",
    }
    assert [path.name for path in (out.parent / "tmp").rglob("*")] == ["greeter", "mine.txt"]


def test_the_config_counts_workers_under_the_manifests_name(packed):
    manifest = json.loads(members(packed)["MAR-INF/MANIFEST.json"])
    assert manifest["archiverVersion"] == metadata.version("torch-model-archiver")
    name, version = manifest["model"]["modelName"], manifest["model"]["modelVersion"]
    entry = snapshot_in(packed.parents[1])["models"][name][version]
    assert (name, version, entry["marName"]) == ("greeter", "2.1", "greeter.mar")
    assert entry["minWorkers"] == entry["maxWorkers"] == 2


@pytest.mark.parametrize("host", HOSTS)
def test_the_same_archive_runs_on_both_servers(packed, host):
    with serve(packed.parents[1], "--workers", "1", "--name", "other", host=host) as server:
        assert server.name == "other"
        assert server.predict(["you"]) == ["OH, HELLO YOU!"]


def test_requirements_are_pinned_and_not_installed(packed):
    assert members(packed)["requirements.txt"].decode() == f"PyYAML=={metadata.version('pyyaml')}\n"
    assert (
        "install_py_dep_per_model=false"
        in (packed.parents[1] / "config/config.properties").read_text()
    )


def test_torch_is_never_listed_and_what_depends_on_it_is_installed_beside_the_servers(tmp_path):
    listed = "\ufeff--index-url https://user:password@localhost\r\n"
    listed += "Torch>=2\r\nnumpy  # arrays\r\nnot-installed>=1\r\n"
    write_tree(
        tmp_path, {"echo.py": ECHO + "def later(): import torch", "requirements.txt": listed}
    )
    files = members(pack(tmp_path / "echo.py", tmp_path / "out"))
    assert files["requirements.txt"].decode().split() == [
        "not-installed>=1",
        f"numpy=={metadata.version('numpy')}",
    ]
    assert b"requirementsFile" not in files["MAR-INF/MANIFEST.json"]
    asked = members(
        pack(tmp_path / "echo.py", tmp_path / "out", "--install-requirements", "--force")
    )
    assert b"requirementsFile" in asked["MAR-INF/MANIFEST.json"]
    assert yaml.safe_load(asked["model-config.yaml"])["useVenv"] is True
    assert not any(b"password@" in content for content in files.values())


def test_nothing_is_replaced_unasked(tmp_path):
    handler, out = write_tree(tmp_path, {"echo.py": ECHO}) / "echo.py", tmp_path / "out"
    first = pack(handler, out, name="a").read_bytes()
    assert_plain_error(
        surehand("pack", handler, "--name", "a", "--out", out), "a.mar exists", "--force"
    )
    assert (out / "model-store/a.mar").read_bytes() == first
    second = pack(handler, out, name="b")
    assert set(snapshot_in(out)["models"]) == {"a", "b"}
    assert not any("out/" in name for name in members(second))
    properties = out / "config/config.properties"
    properties.write_text(properties.read_text() + "job_queue_size=5\n")
    pack(handler, out, "--force", name="a")
    assert "job_queue_size" in properties.read_text()
    assert "a.mar" in properties.with_suffix(".properties.new").read_text()


def test_another_version_goes_beside_the_first_and_the_highest_is_the_default(tmp_path):
    handler, out = write_tree(tmp_path, {"echo.py": ECHO}) / "echo.py", tmp_path / "out"
    first = pack(handler, out, "--no-trial", "--version", "2.0", name="a").read_bytes()
    flags = ["pack", handler, "--name", "a", "--out", out, "--no-trial", "--version", "1.0"]
    assert "model-store/a-1.0.mar" in surehand(*flags).stdout
    assert_plain_error(surehand(*flags), "a-1.0.mar exists", "--force")
    assert surehand(*flags, "--force").returncode == 0
    assert (out / "model-store/a.mar").read_bytes() == first
    versions = snapshot_in(out)["models"]["a"]
    assert {key: (each["marName"], each["defaultVersion"]) for key, each in versions.items()} == {
        "2.0": ("a.mar", True),
        "1.0": ("a-1.0.mar", False),
    }


def test_requirements_follow_includes_and_lose_their_passwords(tmp_path):
    files = {
        "requirements.txt": "-r base.txt",
        "base.txt": "-r base.txt\nmine @ git+https://bob:password@localhost/mine",
    }
    write_tree(tmp_path, {"echo.py": ECHO, "models/w.bin": "", **files})
    packed = members(pack(tmp_path / "echo.py", tmp_path / "models"))
    assert packed["requirements.txt"] == b"mine @ git+https://localhost/mine\n"
    assert not any(b":password@" in content for content in packed.values())
    assert "model/models/w.bin" in packed


def test_an_archive_can_be_packed_again_with_other_settings(packed, tmp_path):
    again = members(pack(packed, tmp_path, "--set", "timeout=3000"))
    assert again["requirements.txt"] == members(packed)["requirements.txt"]
    assert yaml.safe_load(again["model-config.yaml"])["responseTimeout"] > 3000
    assert "model/wanted.key" in again


def test_a_folders_own_handler_wins_over_the_model_saved_in_it(tmp_path):
    config = '{"architectures": ["BertForSequenceClassification"]}'
    write_tree(tmp_path / "news", {"handler.py": ECHO, "config.json": config})
    result = surehand("pack", tmp_path / "news", "--name", "news", "--out", tmp_path / "out")
    assert "Echo answered 1 of 1 examples" in result.stdout


@pytest.mark.parametrize(
    ("code", "said"),
    [
        (ECHO.replace("return texts", "return []"), "got 1 item and returned 0 answers"),
        ("import elsewhere\n" + ECHO, "No module named 'elsewhere'"),
        ("import os; os._exit(9)", "crashed with exit code 9"),
        ("class Echo(:", "SyntaxError"),
        ("x = 1", "has no subclass of surehand.Handler"),
        ("def handle(data, context): ...", "serve its archive"),
    ],
    ids=["examples", "import", "crash", "syntax", "empty", "classic"],
)
def test_an_archive_that_fails_its_trial_is_not_written(tmp_path, code, said):
    write_tree(tmp_path, {"code/echo.py": code, "lib/elsewhere.py": ""})
    arguments = ["pack", "code/echo.py", "--name", "a", "--out", "new/out"]
    result = surehand(*arguments, cwd=tmp_path, env={"PYTHONPATH": str(tmp_path / "lib")})
    assert_plain_error(result, said)
    assert not (tmp_path / "new").exists()


@pytest.mark.parametrize(
    "flags", [["--name", "../a"], ["--name", "a\nb=c"], ["--name", "a", "--version", "1 2"]]
)
def test_a_name_cannot_be_a_path_or_a_second_line(tmp_path, flags):
    assert_plain_error(surehand("pack", "echo.py", "--out", tmp_path, *flags), "letters, digits")
