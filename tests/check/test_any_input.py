"""Whatever they are given, `check` and `config` end in a result or in a plain error."""

import gzip
import os
import tarfile
import zipfile

import pytest
from hypothesis import given
from hypothesis import strategies as st

from surehand.check.report import as_json, as_text
from surehand.core.errors import SetupError
from surehand.core.model_config import parse_model_config
from surehand.torchserve_files.archive import open_archive
from surehand.torchserve_files.generator.snapshot import snapshot_model_of

from .samples import (
    LOOPS,
    MANY_LOADS_REPORT,
    ONE_WORKER,
    SIMPLE_TRANSFORMERS_REPORT,
    archive,
    brief,
    check,
    config,
    models,
    snapshot,
)

CONFIGS = (
    *(SIMPLE_TRANSFORMERS_REPORT, MANY_LOADS_REPORT, snapshot(indent=1), snapshot(count=0)),
    "NUM_WORKERS=2\nbatch_size=4\n" + models("x", batch_size=2),
    'model_store=/mnt/models\nload_models=a=m,x.mar\nio_ratio="1" # a\nio_ratio=2 \nkeystore=a\n',
)
YAMLS = (
    "minWorkers: '2'\nbatch_size: 8\ntorchrun: {nnodes: 1}\ndeviceIds: [0]\n",
    "a: &a {b: 1}\n<<: *a\nsurehand:\n  workers: 2\n  timeout: 1\nhandler: {c: [*a]}\n",
)
SLIPS = (
    *"\\\n\r\0\x1b\"'{}[],:=#&*!?|>-. \t\xe9\x85\ufeff\u2028",
    *("", "\\\n", "\\u", "\\ud800", "$$A$$", "$$AB$$", "null", "true", "-1", "1e999", "9" * 5000),
    *("!!set ", "!!binary ", "2024-13-45", "[]", "{}", "..", "/", ".nan", "<<: ", "~"),
)


@st.composite
def slipped(draw, samples):
    text = draw(st.sampled_from(samples))
    for _ in range(draw(st.integers(0, 4))):
        at = draw(st.sampled_from(range(len(text) + 1)))
        text = text[:at] + draw(st.sampled_from(SLIPS)) + text[at + draw(st.integers(0, 3)) :]
    return text.encode(draw(st.sampled_from(["utf-8"] * 8 + ["utf-16", "cp1252"])), "replace")


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    return archive(tmp_path_factory.mktemp("any") / "store" / "m.mar").parent


def read_snapshot_model(path):
    return snapshot_model_of(open_archive(path))


def assert_reported(path, store=None):
    report = check(path, store)
    assert as_json(report).isascii()
    plain = as_text(report).replace("\x1b[", "").replace("\n", "")
    assert plain.isprintable()


@given(
    st.tuples(st.just("config.properties"), slipped(CONFIGS) | st.binary(max_size=40))
    | st.tuples(st.just("c.yaml"), slipped(YAMLS))
)
def test_any_config_is_reported_and_fixed_once_and_for_all(store, file):
    path = store.parent / file[0]
    path.write_bytes(file[1])
    assert_reported(path, store)
    assert not any(each.is_fixable for each in check(path, store, fix=True).findings)
    once = path.read_bytes()
    assert (check(path, store, fix=True).fixed, path.read_bytes()) == ([], once)


@given(
    slipped(['{"runtime": "python", "model": {"handler": "handler.py", "configFile": "c"}}']),
    slipped(["from . import a\nimport b.c\nclass A:\n  def handle(s, d): d[0]\n", LOOPS]),
    slipped(YAMLS),
)
def test_any_content_of_an_archive(store, manifest, handler, yaml):
    files = {"MAR-INF/MANIFEST.json": manifest, "c": yaml}
    assert_reported(archive(store.parent / "x.mar", handler=handler, files=files))


@given(
    st.sampled_from(["x.mar", "x.tar.gz"]),
    st.integers(0, 700),
    st.binary(max_size=4),
    st.booleans(),
)
def test_any_damage_to_an_archive(store, name, at, bytes_, is_cut):
    path = archive(store.parent / name, yaml=ONE_WORKER)
    content = path.read_bytes()
    at %= len(content)
    path.write_bytes(content[:at] + bytes_ + (b"" if is_cut else content[at + len(bytes_) :]))
    assert_reported(path)
    if "bad-archive" in [each.code for each in check(path).findings]:
        with pytest.raises(SetupError, match=name):
            read_snapshot_model(path)
    elif not check(path).errors:
        assert read_snapshot_model(path).name == "x"


def bomb(template):
    levels = (f"a{n + 1}: &a{n + 1} {template.replace('@', f'*a{n}')}" for n in range(60))
    return "a0: &a0 {x: 1}\n" + "\n".join(levels)


@pytest.mark.parametrize(
    "text",
    [bomb("[@, @, @]"), bomb("{<<: [@, @]}"), "a: &a [*a]", "a:\n" + "- " * 2000],
    ids=["aliases", "merges", "cycle", "depth"],
)
def test_yaml_that_would_explode(tmp_path, text):
    (tmp_path / "c.yaml").write_text(text)
    assert [each.code for each in check(tmp_path / "c.yaml").findings] == ["syntax"]
    with pytest.raises(SetupError, match=r"aliases expand|nested too deeply"):
        parse_model_config(text.encode(), "c.yaml")
    with pytest.raises(SetupError, match=r"aliases expand|nested too deeply"):
        read_snapshot_model(archive(tmp_path / "m.mar", yaml=text))


def test_deep_json_and_deep_python(tmp_path):
    assert brief(check(config(tmp_path, "models=" + "[" * 50_000))) == ["error bad-json:1"]
    for code in ("(" * 50_000, "-" * 50_000 + "1", "a" + ".a" * 50_000):
        path = archive(tmp_path / "m.mar", yaml=ONE_WORKER, handler=code)
        assert [each.code for each in check(path).findings] == ["bad-handler"]


def test_a_flood_of_findings_is_cut_short(tmp_path):
    report = check(config(tmp_path, "".join(f"key{n}=1\n" for n in range(5000))))
    assert (len(report.findings), "first 100" in report.notes[-1]) == (100, True)


def test_a_config_that_inflates_is_not_read(tmp_path):
    path = archive(tmp_path / "m.mar", yaml=" " * 5_000_000)
    for read in (check, read_snapshot_model):
        with pytest.raises(SetupError, match="too large"):
            read(path)
    with zipfile.ZipFile(path, "w", zipfile.ZIP_BZIP2) as file:
        file.writestr("handler.py", "")
    assert brief(check(path)) == ["error bad-archive"]
    with pytest.raises(SetupError, match="more than deflate"):
        read_snapshot_model(path)


@pytest.mark.parametrize("kind", [tarfile.REGTYPE, tarfile.XHDTYPE, tarfile.GNUTYPE_LONGNAME])
def test_a_tar_that_claims_terabytes(tmp_path, kind):
    header = tarfile.TarInfo("m/weights")
    header.size, header.type = 10**13, kind
    (tmp_path / "m.tar.gz").write_bytes(gzip.compress(header.tobuf(tarfile.GNU_FORMAT)))
    with pytest.raises(SetupError, match=r"unpacks to more|not a whole \.tar\.gz"):
        read_snapshot_model(tmp_path / "m.tar.gz")
    if kind == tarfile.REGTYPE:
        with pytest.raises(SetupError, match="unpacks to more"):
            check(tmp_path / "m.tar.gz")
    else:
        assert brief(check(tmp_path / "m.tar.gz")) == ["error bad-archive"]


@pytest.mark.parametrize("name", ["config.properties", "c.yaml", "m.mar"])
def test_a_pipe_is_refused_without_waiting(tmp_path, name):
    os.mkfifo(tmp_path / name)
    with pytest.raises(SetupError, match="not a regular file"):
        check(tmp_path / name)
    with pytest.raises(SetupError, match="not a regular file"):
        read_snapshot_model(tmp_path / name)


def test_pipes_and_loops_inside_a_store(tmp_path):
    folder = archive(tmp_path / "store" / "m", yaml=ONE_WORKER)
    os.mkfifo(folder / "pipe.py")
    os.mkfifo(folder.parent / "pipe.mar")
    (folder / "loop").symlink_to(folder)
    (folder / "dangling").symlink_to("nowhere")
    assert brief(check(config(tmp_path, "load_models=all"), folder.parent)) == []
    assert read_snapshot_model(folder).name == "m"
