import os
import zipfile

import pytest

from support.projects import ECHO, write_tree
from support.servers import REPO, pack, plain_archive
from surehand.check.linter import check_path
from surehand.torchserve_files.generator.profiles import Profile, Target
from surehand.torchserve_files.generator.properties import properties_text, warnings_in
from surehand.torchserve_files.generator.snapshot import read_snapshot_models
from surehand.torchserve_files.startup import Machine
from surehand.torchserve_files.store import Store

from .samples import LOOPS, ONE_WORKER, SUREHAND, archive, brief, check, config

BASE = "from ts.torch_handler.base_handler import BaseHandler\n"
ONE_CLASS = BASE + "class A(BaseHandler): ...\n"
PRIVATE_KEY = "-----BEGIN PRIVATE KEY-----\nAAAA\n"


def found_in(folder, handler=LOOPS, files=(), name="m.mar", yaml=ONE_WORKER, **declared):
    return brief(check(archive(folder / name, yaml=yaml, handler=handler, files=files, **declared)))


@pytest.mark.parametrize("name", ["m.mar", "m.tar.gz", "m"])
def test_every_format_gives_the_same_and_runs_no_code(tmp_path, name):
    code = f"open({str(tmp_path / 'ran')!r}, 'w')\n"
    files = {"pkg/__init__.py": code + "from .gone import x\n", "keys/a.pem": PRIVATE_KEY}
    found = found_in(
        tmp_path, code + "import pkg\n" + LOOPS, files, name, ONE_WORKER + "batchSize: x"
    )
    assert sorted(found) == ["error bad-value:3", "error missing-module:2", "error secret"]
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("handler", "files", "found"),
    [
        (ONE_CLASS, {}, []),
        (ONE_CLASS + "if __name__ == '__main__':\n    class B: ...", {}, []),
        (ONE_CLASS + "class B: ...\nhandle = A().handle", {}, []),
        ("from impl import handle", {"impl.py": LOOPS}, []),
        (SUREHAND, {}, []),
        ("import surehand as s\nclass A: ...\nclass B(s.TextClassifier): ...", {}, []),
        (None, {}, ["error bad-handler:6"]),
        ("def handle(:\n", {}, ["error bad-handler:1"]),
        (ONE_CLASS + "class B: ...", {}, ["error bad-handler:3"]),
        ("from impl import A", {"impl.py": ONE_CLASS}, ["error bad-handler:6"]),
        ("class A:\n    def handle(self, d, c): ...", {}, ["error bad-handler:1"]),
        ("import os.path, numpy, yaml\n" + LOOPS, {}, []),
        ("try:\n    import gone\nexcept ImportError:\n    pass\n" + LOOPS, {}, []),
        ("from a import b\n" + LOOPS, {"a/b.py": "from . import c", "a/c.py": ""}, []),
        ("import fast\n" + LOOPS, {"fast.cpython-39-x86_64-linux-gnu.so": ""}, []),
        ("import rare_lib\n" + LOOPS, {"requirements.txt": "Rare-Lib==1"}, []),
        ("import my_helpers\n" + LOOPS, {}, ["error missing-module:1"]),
        ("import a\n" + LOOPS, {"a.py": "\nimport my_helpers"}, ["error missing-module:2"]),
        ("import detectron2\n" + LOOPS, {}, ["warning missing-module:1"]),
        ("import rare\n" + LOOPS, {"requirements.txt": "other"}, ["warning missing-module:1"]),
        ("from my_pkg.clean import x\n" + LOOPS, {"clean.py": ""}, ["error flattened-file:1"]),
        ("from my_pkg import clean\n" + LOOPS, {"clean.py": ""}, ["error flattened-file:1"]),
        ("from .clean import x\n" + LOOPS, {"clean.py": ""}, ["error flattened-file:1"]),
        (LOOPS + "open('assets/v.txt')", {"v.txt": ""}, ["warning flattened-file:3"]),
        (LOOPS + "path.join(d, 'assets', 'v.txt')", {"v.txt": ""}, ["warning flattened-file:3"]),
        (LOOPS + "open('assets/v.txt')", {"v.txt": "", "assets/v.txt": ""}, []),
        (LOOPS, {"tokenize.py": ""}, ["warning clashing-file"]),
        (LOOPS, {".env": "DB_PASSWORD=x"}, ["error secret"]),
        (LOOPS, {"id_rsa.pub": "ssh-rsa AAAA"}, ["warning secret"]),
        (LOOPS, {"credentials.py": "", "tokenizer.json": '{"token": "a"}'}, []),
        (LOOPS, {"../outside": ""}, ["error bad-archive"]),
        (LOOPS, {"MAR-INF/MANIFEST.json": "{"}, ["error bad-archive"]),
    ],
)
def test_handlers_and_their_files(tmp_path, handler, files, found):
    assert found_in(tmp_path, handler, files) == found


@pytest.mark.parametrize(
    ("named", "found"),
    [
        ("image_classifier", []),
        ("text_classifier", ["error first-request-only:6"]),
        ("h:handle", []),
        ("h:A", ["error bad-handler:6"]),
        ("image_clasifier", ["error bad-handler:6"]),
    ],
)
def test_how_the_manifest_names_the_handler(tmp_path, named, found):
    yaml = ONE_WORKER + "batchSize: 2"
    path = archive(tmp_path / "m", yaml=yaml, handler=None, files={"h.py": ONE_CLASS + LOOPS})
    manifest = path / "MAR-INF/MANIFEST.json"
    manifest.write_text(manifest.read_text().replace("handler.py", named))
    assert brief(check(path)) == found


def test_a_declared_file_that_is_gone(tmp_path):
    assert found_in(tmp_path, serializedFile="model.pt") == ["error missing-file:8"]


def test_a_file_that_is_there_twice(tmp_path):
    path = archive(tmp_path / "m.mar", yaml=ONE_WORKER)
    with zipfile.ZipFile(path, "a") as file:
        file.writestr("./handler.py", LOOPS)
    assert brief(check(path)) == ["error clashing-file"]


def test_a_module_in_the_current_folder_is_not_the_servers(tmp_path, monkeypatch):
    monkeypatch.chdir(write_tree(tmp_path, {"my_helpers.py": ""}))
    monkeypatch.syspath_prepend(tmp_path)
    assert found_in(tmp_path, "import my_helpers\n" + LOOPS) == ["error missing-module:1"]


def methods(**bodies):
    lines = (f"    def {name}(self, data, context=None): {body}\n" for name, body in bodies.items())
    return BASE + "class A(BaseHandler):\n" + "".join(lines)


@pytest.mark.parametrize(
    ("handler", "is_found"),
    [
        (methods(preprocess="return data[0].get('data') or data[0].get('body')"), True),
        (methods(preprocess="log.info(data); data = data[0]; return list(data)"), True),
        (methods(handle="return self.read(data) * len(data)", read="return [data[0]]"), True),
        (methods(handle="return super().handle(data, context)", preprocess="data[0]"), True),
        ("def handle(rows, context):\n    if rows is None: return\n    return [rows[0]]", True),
        (methods(preprocess="kind = data[0]; return [row for row in data]"), False),
        (methods(preprocess="return data[0], [data[i] for i in range(len(data))]"), False),
        (methods(preprocess="print(data[0]); return super().preprocess(data)"), False),
        (methods(handle="return [self.preprocess(r) for r in data]", preprocess="data[0]"), False),
        (methods(postprocess="return data[0]"), False),
        (SUREHAND + "class B(Handler):\n    def preprocess(self, item): item[0]", False),
    ],
)
def test_reading_only_the_first_request(tmp_path, handler, is_found):
    batched = found_in(tmp_path, handler, yaml=ONE_WORKER + "batchSize: 2")
    assert [each.partition(":")[0] for each in batched] == ["error first-request-only"] * is_found
    assert found_in(tmp_path, handler) == []


SAMPLE_HANDLERS = sorted((REPO / "handlers").glob("*.py"))
assert SAMPLE_HANDLERS


@pytest.mark.parametrize("file", SAMPLE_HANDLERS, ids=lambda f: f.stem)
def test_no_error_in_the_sample_handlers(tmp_path, file):
    found = found_in(tmp_path, file.read_text(), yaml=ONE_WORKER + "batchSize: 8")
    assert {each.partition(":")[0] for each in found} <= {"warning missing-module"}


@pytest.mark.parametrize("form", ["default", "tgz", "no-archive"])
def test_the_real_archivers_formats(tmp_path, form):
    write_tree(tmp_path, {"h.py": ONE_CLASS, "c.yaml": ONE_WORKER + "batchSize: 3"})
    flags = ["--archive-format", form, "--config-file", tmp_path / "c.yaml"]
    plain_archive(tmp_path / "h.py", tmp_path / "store", *flags)
    report = check(tmp_path / "store")
    assert (brief(report), report.models[0].settings["batchSize"].value) == ([], 3)


@pytest.fixture(scope="module")
def packed(tmp_path_factory):
    files = {"echo.py": "import credentials\n" + ECHO, "credentials.py": "", ".env": "KEY=1"}
    folder = write_tree(tmp_path_factory.mktemp("packed") / "source", files)
    pack(folder / "echo.py", folder.parent / "out", "--no-trial")
    return folder.parent / "out"


@pytest.mark.parametrize(
    "part", ["", "config/config.properties", "model-store", "model-store/model.mar"]
)
def test_what_pack_writes_is_clean(packed, part):
    report = check(packed / part)
    assert (brief(report), [model.name for model in report.models]) == ([], ["model"])


@pytest.mark.parametrize("profile", Profile)
def test_each_generated_profile_is_clean(packed, tmp_path, profile):
    store, target = packed / "model-store", Target(profile, 8, 2, 16 * 10**9)
    report = check(
        config(tmp_path, properties_text(read_snapshot_models(Store(store)), target=target)), store
    )
    assert (brief(report), len(report.models)) == ([], 1)


@pytest.mark.parametrize("gpus", [0, 4])
@pytest.mark.parametrize(("gigabytes", "fits"), [(5, False), (9, True), (20, True), (64, True)])
def test_check_and_config_agree_on_memory(tmp_path, gpus, gigabytes, fits):
    store, machine = tmp_path / "store", (16, gpus, gigabytes * 10**9)
    for name, size in (("a", 10**9), ("b", 2 * 10**9)):
        with (archive(store / name) / "weights.bin").open("wb") as file:
            file.truncate(size)
    text = properties_text(
        read_snapshot_models(Store(store)), target=Target(Profile.throughput, *machine)
    )
    findings = check_path(config(tmp_path, text), store, machine=Machine(*machine)).findings
    said = [*warnings_in(text), *(each.message for each in findings)]
    assert ["7.5 GB" in each for each in said] == ([] if fits else [True, True])


@pytest.mark.parametrize("name", ["m.mar", "m.tar.gz", "m"])
def test_a_long_config_is_read_whatever_its_name(tmp_path, name):
    files = {"tuning.conf": ONE_WORKER + "batchSize: 3\n#" + "-" * 50_000}
    archive(tmp_path / name, files=files, configFile="tuning.conf")
    assert check(tmp_path / name).models[0].settings["batchSize"].value == 3
    assert read_snapshot_models(Store(tmp_path))[0].config.torchserve["batchSize"] == 3


def test_a_store_with_a_model_one_folder_down(tmp_path):
    archive(tmp_path / "model-store" / "outer" / "m", yaml=ONE_WORKER)
    assert [model.name for model in check(tmp_path).models] == ["m"]


def test_weights_are_never_read(tmp_path):
    """They are damaged here, which reading them would show."""
    weights = os.urandom(2_000_000)
    path = archive(tmp_path / "m.mar", yaml=ONE_WORKER, files={"weights.bin": weights})
    path.write_bytes(path.read_bytes().replace(weights[100:150], bytes(50)))
    with zipfile.ZipFile(path) as file:
        assert file.testzip() == "weights.bin"
    assert brief(check(path)) == []
    with (archive(tmp_path / "m", yaml=ONE_WORKER) / "weights.bin").open("wb") as file:
        file.truncate(10**12)
    assert brief(check(tmp_path / "m")) == ["warning memory:1"]
