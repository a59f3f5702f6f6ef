"""What `serve` makes of existing TorchServe archives and configs, before any worker starts."""

import gzip
import io
import json
import logging
import tarfile
import threading

import pytest
from check.samples import LOOPS, ONE_WORKER, SUREHAND, archive, brief, check, entry, snapshot
from hypothesis import example, given
from hypothesis import strategies as st

from support.projects import assert_plain_error, write_tree
from support.servers import surehand
from support.strategies import json_values
from surehand.core.errors import SetupError
from surehand.core.logs import logger
from surehand.repository.dependencies import missing_requirements
from surehand.repository.model_repository import ModelRepository, RepositoryOptions
from surehand.torchserve_files.archive import open_for_serving
from surehand.torchserve_files.registration import BY_ROUTE, Registration

FORMATS = ("m.mar", "m.tar.gz", "m")
STREAMS = """from ts.handler_utils.utils import send_intermediate_predict_response as send
def handle(data, context):
    send([1], context.request_ids, "", 200, context)
"""


@pytest.fixture
def log(caplog):
    logger.addHandler(caplog.handler)
    with caplog.at_level(logging.INFO, logger.name):
        yield caplog
    logger.removeHandler(caplog.handler)


def deployment(folder, text, where="config/config.properties"):
    return write_tree(folder, {where: text})


def versions(sources):
    return {key: source.version for key, source in sources.items()}


@pytest.mark.parametrize(
    ("code", "declared", "is_classic"),
    [
        (LOOPS, "handler.py", True),
        (None, "image_classifier", True),
        (
            "from ts.torch_handler.base_handler import BaseHandler as B\nclass A(B): ...",
            "handler",
            True,
        ),
        ("import surehand\n@surehand.guarded\nclass A: ...", "handler.py", True),
        ("def (", "handler.py", True),
        ("from base import Base\nclass Wrapper:\n    inner = Base", "handler.py", True),
        (SUREHAND + LOOPS, "handler.py", True),
        (SUREHAND + "def run(data, context): ...", "handler:run", True),
        ("from circle import A\nclass B(A): ...", "handler.py", True),
        ("import surehand\nclass Unpaid(surehand.RequestError): ...", "handler.py", True),
        (SUREHAND, "handler.py", False),
        ("import surehand as s\nclass A(s.TextClassifier): ...", "handler.py", False),
        ("from surehand import TextClassifier", "handler.py", False),
        ("from base import Base as B\nclass A(B): ...", "handler.py", False),
        ("import base\nclass A(base.Base): ...", "handler.py", False),
        ("from lib import inner\nclass A(inner.Base): ...", "handler.py", False),
    ],
)
def test_whose_handler_it_is_is_decided_without_running_it(tmp_path, code, declared, is_classic):
    base = "raise SystemExit\nfrom surehand import *\nclass Base(Handler): ..."
    model = {"modelName": "m", "modelVersion": "1", "handler": declared}
    files = {"base.py": base, "lib/inner.py": base, "circle.py": "from handler import B as A"}
    files["MAR-INF/MANIFEST.json"] = json.dumps({"model": model})
    assert (
        open_for_serving(archive(tmp_path / "m.mar", handler=code, files=files)).is_surehand
        is not is_classic
    )


@pytest.mark.parametrize("file", FORMATS)
def test_each_format_unpacks_with_its_yamls_settings(tmp_path, opened, file):
    yaml = "minWorkers: 2\nmaxWorkers: 3\nbatchSize: 4\nresponseTimeout: 900\njobQueueSize: 7\n"
    yaml += "deviceType: cpu\ntimeout: soon\nhandlers: 1\nhandler: [any, shape]\nbatchSize: 5\n"
    path = archive(tmp_path / "store" / file, yaml=yaml, files={"a/b.bin": bytes(2_000_000)})
    for source in (opened(path)["m"], opened(path.parent)["m"]):
        source.unpack()
        assert source.model_dir == source.root
        assert (source.root / "handler.py").read_text() == LOOPS
        assert (source.root / "a/b.bin").read_bytes() == bytes(2_000_000)
        assert source.classic == Registration("handler.py", 5, job_queue_size=7)
        assert source.config.chosen == {
            "workers": 2,
            "max_batch_size": 5,
            "max_queue": 17,
            "device": "cpu",
            "chunk_timeout": 900,
            "timeout": 2700,
            "max_body_bytes": 6_553_500,
        }


def test_flags_and_variables_win_and_the_queue_follows_them(tmp_path, opened, monkeypatch):
    path = archive(tmp_path / "m.mar", yaml=ONE_WORKER + "surehand: {threads: 3}")
    monkeypatch.setenv("SUREHAND_MAX_BODY_BYTES", "1kb")
    source = opened(path, "max_batch_size=8", workers="3", timeout="5")["m"]
    settings = source.config.settings
    assert (source.classic.batch_size, settings.max_queue, settings.threads) == (8, 124, 3)
    assert (settings.timeout, settings.chunk_timeout, settings.max_body_bytes) == (5, 5, 1000)
    assert opened(archive(tmp_path / "n.mar"))["n"].config.settings.workers is None


def test_what_cannot_reach_a_classic_handler_is_named(tmp_path, opened, log):
    file = write_tree(tmp_path, {"other.yaml": ONE_WORKER + "batchSize: 4"}) / "other.yaml"
    path = archive(tmp_path / "m.mar")
    assert opened(path, "handler.top=3", config=file)["m"].config.settings.workers == 1
    assert "Not using batchSize, top:" in log.text
    with pytest.raises(SetupError, match="no config file at"):
        opened(path, config=tmp_path / "none.properties")


@pytest.mark.parametrize(
    ("how", "said"),
    [
        ({"yaml": "batchSize: 4".encode("utf-16")}, "not UTF-8"),
        ({"yaml": "a: ["}, "not valid YAML"),
        ({"configFile": "gone.yaml"}, 'has no "gone.yaml"'),
    ],
)
def test_a_yaml_that_no_worker_could_read_is_refused(tmp_path, opened, how, said):
    with pytest.raises(SetupError, match=said):
        opened(archive(tmp_path / "m.mar", **how))


def test_an_unpacked_archive_is_left_as_it_is(tmp_path, opened):
    weights = "w" * 2_000_000
    path = archive(tmp_path / "m", files={"a/data": "old", "weights": weights})
    (path / "b").mkdir()
    (path / "b/same").symlink_to("../a")
    (path / "b/circle").symlink_to("..")
    source = opened(path)["m"]
    source.unpack()
    assert (source.root / "b/same/data").read_text() == "old"
    write_tree(source.root, {"a/data": "new", "a/more": "", "weights": "new"})
    assert (path / "weights").stat().st_size == len(weights)
    assert [(each.name, each.read_text()) for each in (path / "a").iterdir()] == [("data", "old")]


def test_a_tarball_that_is_no_model_leaves_the_one_archive_its_name(tmp_path, opened):
    archive(tmp_path / "m.mar")
    with tarfile.open(tmp_path / "samples.tar.gz", "w:gz") as file:
        file.addfile(tarfile.TarInfo("samples/first.txt"))
    assert list(opened(tmp_path, name="service")) == ["service"]


def test_a_config_of_any_name_can_be_given(tmp_path, opened):
    archive(tmp_path / "m.mar")
    (tmp_path / "ts.conf").write_text("load_models=other=m.mar")
    assert list(opened(tmp_path, config=tmp_path / "ts.conf")) == ["other"]


def tgz(path, *members):
    """A good archive, and then these."""
    with tarfile.open(archive(path)) as good:
        members = [*((each, good.extractfile(each).read()) for each in good), *members]
    with tarfile.open(path, "w:gz") as file:
        for member, content in members:
            member.size = len(content)
            file.addfile(member, io.BytesIO(content))
    return path


def link(name, target, kind=tarfile.SYMTYPE):
    member = tarfile.TarInfo(name)
    member.type, member.linkname = kind, str(target)
    return member, b""


@pytest.mark.parametrize("kind", [tarfile.SYMTYPE, tarfile.LNKTYPE, tarfile.FIFOTYPE])
def test_a_link_in_a_tgz_leads_nowhere(tmp_path, opened, kind):
    outside = write_tree(tmp_path / "outside", {"file": "mine"})
    links = link("m/a", outside / "file", kind), link("m/b", outside, kind)
    source = opened(tgz(tmp_path / "m.tar.gz", *links, (tarfile.TarInfo("m/a"), b"x")))["m"]
    source.unpack()
    assert [(source.root / name).read_text() for name in "ab"] == ["x", ""]
    with pytest.raises(SetupError, match="Cannot unpack"):
        opened(tgz(tmp_path / "n.tar.gz", *links, (tarfile.TarInfo("n/b/new"), b"x")))["n"].unpack()
    assert [(each.name, each.read_text()) for each in outside.iterdir()] == [("file", "mine")]


def test_a_tgz_that_escapes_grows_or_is_damaged_is_refused(tmp_path, opened, monkeypatch):
    with pytest.raises(SetupError, match="outside its folder"):
        opened(tgz(tmp_path / "a.tar.gz", (tarfile.TarInfo("a/../../escaped"), b"")))
    source = opened(tgz(tmp_path / "b.tar.gz"))["b"]
    grown = tgz(tmp_path / "b.tar.gz", (tarfile.TarInfo("b/zeros"), bytes(3_000_000)))
    with pytest.raises(SetupError, match="changed while it was read"):
        source.unpack()
    monkeypatch.setattr("surehand.torchserve_files.unpacking.ALWAYS_ALLOWED_BYTES", 1000)
    with pytest.raises(SetupError, match="over 100 times its size"):
        opened(grown)
    stored = gzip.compress(gzip.decompress(tgz(tmp_path / "c.tar.gz").read_bytes()), 0)
    (tmp_path / "c.tar.gz").write_bytes(stored.replace(b"'ok'", b"'no'"))
    with pytest.raises(SetupError, match=r"not a whole \.tar\.gz"):
        opened(tmp_path / "c.tar.gz")


def test_a_tgz_among_a_models_files_makes_no_store(tmp_path, opened):
    write_tree(tmp_path / "net", {"model.keras": "", "data.tar.gz": ""})
    with pytest.raises(SetupError, match=r"[Kk]eras"):
        opened(tmp_path / "net")


@pytest.mark.parametrize(
    ("manifest", "name", "version"),
    [
        ({"model": {"handler": "handler.py"}}, "old_one", "1.0"),
        (
            {"specificationVersion": "1.0", "model": {"modelName": "m", "modelVersion": 1.5}},
            "m",
            "1.5",
        ),
        (None, "old_one", "1.0"),
    ],
)
def test_an_old_manifest_opens(tmp_path, opened, manifest, name, version):
    archive(
        tmp_path / "old-one.mar", files={"MAR-INF/MANIFEST.json": manifest and json.dumps(manifest)}
    )
    sources = opened(deployment(tmp_path, "default_service_handler=handler.py"))
    assert versions(sources) == {name: version}
    assert sources[name].classic.handler == "handler.py"


@pytest.mark.parametrize(
    ("store", "where", "source", "config"),
    [
        ("model-store", "config/config.properties", ".", None),
        ("model-store", "config/config.properties", "model-store", None),
        ("model_store", "config.properties", "model_store", None),
        ("mars", "mars/config.properties", "mars", None),
        ("mars", "config.properties", "mars", None),
        ("mars", "config.properties", ".", None),
        ("mars", "config.properties", "config.properties", None),
        ("mars", "etc/ts.properties", "mars", "etc/ts.properties"),
        ("mars", "etc/ts.properties", "mars/m.mar", "etc/ts.properties"),
    ],
)
def test_the_config_is_found_and_named(tmp_path, opened, log, store, where, source, config):
    archive(tmp_path / store / "m.mar")
    archive(tmp_path / store / "unlisted.mar")
    deployment(tmp_path, f"model_store={store}\nload_models=alias=m.mar", where)
    assert list(opened(tmp_path / source, config=config and tmp_path / config)) == ["alias"]
    assert f"Using {tmp_path / where}." in log.text


def test_a_config_for_another_store_or_for_surehands_own_archives_is_not_used(tmp_path, opened):
    archive(tmp_path / "mars/m.mar")
    deployment(tmp_path, "model_store=model-store\nload_models=alias=m.mar")
    archive(tmp_path / "model-store/m.mar", handler=SUREHAND)
    assert list(opened(tmp_path / "mars")) == list(opened(tmp_path)) == ["m"]
    assert list(opened(tmp_path, config=tmp_path / "config/config.properties")) == ["alias"]


@pytest.mark.parametrize("dress", [str, lambda text: "\ufeff" + text.replace("\n", "\r\n")])
def test_the_configs_keys_count_in_torchserves_order(tmp_path, opened, monkeypatch, dress):
    archive(tmp_path / "a.mar", yaml="batchSize: 2")
    archive(tmp_path / "b.mar")
    table = {name: {"1.0": {"batchSize": 9, "responseTimeout": 30}} for name in "ab"}
    write_tree(tmp_path, {"metrics.yaml": ""})
    monkeypatch.setenv("TS_SERVICE_ENVELOPE", BY_ROUTE)
    monkeypatch.setenv("CREW", "3")
    text = (
        f"default_workers_per_model=$$CREW$$\nmodels={json.dumps(table)}\njob_queue_size=10 \n"
        "max_request_size=99\nservice_envelope=body\ndecode_input_request=false\n"
        "limit_max_image_pixels=false\nmetrics_config=metrics.yaml\ndefault_startup_timeout=7\n"
        "keystore_pass=$$NOT_SET$$\n"
    )
    a, b = opened(deployment(tmp_path, dress(text))).values()
    assert (a.config.settings.max_batch_size, a.config.settings.chunk_timeout) == (2, 120)
    metrics = tmp_path / "metrics.yaml"
    assert b.classic == Registration("handler.py", 9, 100, 7, 10, "body", False, False, metrics)
    settings = b.config.settings
    assert (settings.workers, settings.chunk_timeout, settings.max_queue) == (3, 30, 37)
    assert settings.max_body_bytes == 99
    deployment(tmp_path, dress(text + "enable_envvars_config=true"))
    assert opened(tmp_path)["b"].classic.envelope == BY_ROUTE


def three_versions(folder):
    for version in ("1", "10", "2"):
        archive(folder / f"v{version}.mar", "m", version)
    marked = {each: entry(f"v{each}.mar", defaultVersion=each == "2") for each in ("1", "2", "10")}
    return "model_snapshot=" + json.dumps({"name": "s", "modelCount": 3, "models": {"m": marked}})


def test_every_version_is_served_with_torchserves_default(tmp_path, opened):
    marked = three_versions(tmp_path)
    assert versions(opened(tmp_path)) == {"m": "10", "m/2": "2", "m/1": "1"}
    deployment(tmp_path, "load_models=v1.mar,v10.mar,v1.mar")
    assert versions(opened(tmp_path)) == {"m": "1", "m/10": "10"}
    assert versions(opened(deployment(tmp_path, marked))) == {"m": "2", "m/1": "1", "m/10": "10"}


def test_name_renames_a_lone_archive_but_not_what_a_config_loads(tmp_path, opened):
    archive(tmp_path / "m.mar")
    assert list(opened(tmp_path, name="service")) == ["service"]
    deployment(tmp_path, snapshot({"mnist": entry(batchSize=3)}))
    assert opened(tmp_path, name="service")["mnist"].classic.batch_size == 3


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("models={", "line 1: models is not valid JSON"),
        ("\njob_queue_size=many", "line 2: job_queue_size must be a whole number"),
        ("service_envelope=kfserving", "must be body, json"),
        ("load_models=$$NOT_SET$$", 'unset variable "NOT_SET"'),
        ("load_models=\\u12", "Java cannot read it"),
        (snapshot(count=0), "loads no model"),
        ("load_models=other.mar", '"other.mar", which is not in'),
        ("load_models=https://me:word@host.invalid/m.mar?key=word", 'from a URL. Put "m.mar" in'),
    ],
)
def test_a_config_that_cannot_be_followed_is_refused(tmp_path, opened, text, said):
    archive(tmp_path / "m.mar")
    with pytest.raises(SetupError, match=said):
        opened(deployment(tmp_path, text))


@pytest.mark.parametrize("ids", ["1", "0,1", "['1']", "[true]", "[-1]", "{0: 1}"])
def test_device_ids_that_torchserve_would_drop_get_a_warning(tmp_path, opened, log, ids):
    source = opened(archive(tmp_path / "m.mar", yaml=f"deviceIds: {ids}"))["m"]
    assert source.device_ids == ()
    assert "Not using deviceIds of m" in log.text


@pytest.mark.parametrize("file", ["m.mar", "m.tar.gz", "m"])
def test_a_cancelled_unpacking_leaves_nothing(tmp_path, opened, file):
    source, cancelled = opened(archive(tmp_path / file))["m"], threading.Event()
    cancelled.set()
    with pytest.raises(SetupError, match="cancelled"):
        source.unpack(cancelled)
    assert not source.root.exists()


def test_what_is_not_used_gets_a_line_each(tmp_path, opened, log):
    requirements = {"r.txt": "pyyaml\npytest<1\nno-such-package==2\nold; python_version<'3'\n"}
    yaml = "useJobTicket: true\nbatchSize: '4'"
    archive(tmp_path / "m.mar", yaml=yaml, files=requirements, requirementsFile="r.txt")
    text = "inference_address=https://127.0.0.1:8443\nenable_model_api=true\nmodels={m:{1:{}}}"
    opened(deployment(tmp_path, text))
    warnings = [each.getMessage() for each in log.records if each.levelno == logging.WARNING]
    words = ["inference_address", "tokens", "TLS", "enable_model_api", '"m" "1" of models']
    words += ["useJobTicket", "batchSize", "pytest<1 (not"]
    assert all(word in line for word, line in zip(words, dict.fromkeys(warnings), strict=True))
    assert warnings[-1].endswith("), no-such-package==2. Install them.")


@pytest.mark.parametrize(
    ("how", "said"),
    [
        ({"yaml": ONE_WORKER + "parallelType: tp"}, "parallelType"),
        ({"yaml": ONE_WORKER + "parallelLevel: 2"}, "parallelLevel"),
        ({"yaml": ONE_WORKER + "torchrun: {nproc-per-node: 4}"}, "torchrun"),
        ({"yaml": ONE_WORKER + "sequenceBatching: true"}, "sequence batching"),
        ({"yaml": ONE_WORKER + "asyncCommunication: true"}, "asyncCommunication"),
        ({"handler": "from ts.torch_handler import trt_llm_handler\n" + LOOPS}, "TensorRT-LLM"),
        ({"manifest": {"model": {"modelName": "bad", "handler": "vllm_handler"}}}, "vLLM"),
        ({"manifest": {"runtime": "LSP", "model": {"modelName": "bad", "handler": "a:B"}}}, "C++"),
    ],
)
def test_what_is_not_supported_is_named_by_check_and_refused(tmp_path, opened, log, how, said):
    files = {"MAR-INF/MANIFEST.json": json.dumps(how["manifest"])} if "manifest" in how else {}
    given = {key: how[key] for key in how.keys() - {"manifest"}}
    path = archive(tmp_path / "bad.mar", files=files, **given)
    report = check(path)
    [finding] = [each for each in report.findings if each.code == "needs-torchserve"]
    assert said in finding.message
    assert not report.errors
    with pytest.raises(SetupError, match="keep it on TorchServe") as refusal:
        opened(path)
    assert said in str(refusal.value)
    archive(tmp_path / "good.mar")
    assert list(opened(tmp_path)) == ["good"]
    assert said in log.text


def test_keys_that_ask_for_nothing_are_not_refused(tmp_path, opened):
    yaml = ONE_WORKER + "sequenceBatching: false\nparallelLevel: 1\nparallelType: ''"
    path = archive(tmp_path / "m.mar", yaml=yaml, handler=LOOPS)
    assert (brief(check(path)), list(opened(path))) == ([], ["m"])


@pytest.mark.parametrize("is_continuous", [False, True])
def test_streaming_and_continuous_batching_are_served(tmp_path, opened, is_continuous):
    yaml = ONE_WORKER + f"continuousBatching: {is_continuous}"
    path = archive(tmp_path / "m.mar", yaml=yaml, handler=STREAMS)
    assert "warning needs-torchserve" not in brief(check(path))
    assert opened(path)["m"].classic.is_continuous is is_continuous


def test_a_workflow_is_named_by_check_and_refused(tmp_path, opened, log):
    write_tree(tmp_path, {"flow.war": "PK"})
    assert (
        brief(check(tmp_path))
        == brief(check(tmp_path / "flow.war"))
        == ["warning needs-torchserve"]
    )
    with pytest.raises(SetupError, match="workflows"):
        opened(tmp_path / "flow.war")
    archive(tmp_path / "m.mar")
    assert list(opened(tmp_path)) == ["m"]
    assert "Leaving out flow.war" in log.text


@pytest.mark.parametrize(
    ("command", "remedy"),
    [
        ("pack m.mar --name m --out dist", "needs no packing"),
        ("tune m.mar --samples s.txt --out t.yaml", "serve it with --set"),
        ("serve m.mar --server torchserve --port 0", "Run torchserve itself"),
    ],
)
def test_the_commands_that_need_surehands_handler_say_so(tmp_path, command, remedy):
    archive(write_tree(tmp_path, {"s.txt": "a\nb"}) / "m.mar")
    assert_plain_error(surehand(*command.split(), cwd=tmp_path), "written for TorchServe", remedy)


_KEYS = "load_models models model_snapshot job_queue_size max_request_size metrics_config".split()  # noqa: SIM905


@given(st.sampled_from(_KEYS), st.text(max_size=30), json_values)
@example(key="load_models", text="", value={"\U00010000": None, "$$": None})
def test_any_config_manifest_or_yaml_is_served_or_refused(tmp_path_factory, key, text, value):
    folder = tmp_path_factory.getbasetemp() / "any"
    fields = ("batchSize", "minWorkers", "responseTimeout", "jobQueueSize", "defaultVersion")
    anywhere = dict.fromkeys((*fields, "handler", "torchrun", "deviceType"), value)
    declared = ("modelVersion", "requirementsFile", "configFile")
    cases = [(f"{key}={text}", {}), (f"{key}={json.dumps(value)}", {})]
    cases += [(snapshot(**dict.fromkeys(fields, value)), {}), ("", {"yaml": json.dumps(anywhere)})]
    for properties, how in [*cases, *(("", {field: value}) for field in declared)]:
        archive(folder / "m.mar", **how)
        (folder / "config.properties").write_bytes(properties.encode(errors="replace"))
        try:
            [source] = (
                ModelRepository(RepositoryOptions(str(folder)), folder.parent).open_all().values()
            )
        except SetupError as error:
            assert "Cannot read" not in str(error)  # noqa: PT017
        else:
            settings = source.config.settings
            assert min(settings.max_batch_size, settings.chunk_timeout, settings.max_queue) >= 1


@given(st.binary(max_size=20) | st.text("ab=<>1.;'[]@ #-/\\\r\n", max_size=20).map(str.encode))
@example(b"a\x1b==1")
def test_any_requirements_are_named_on_one_line(content):
    names = missing_requirements(b"no-such-package\n" + content)
    assert names
    assert all(name.isprintable() for name in names)
