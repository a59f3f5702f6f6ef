"""config.properties beside a store that holds m.mar. A new case is one more row."""

import json
from dataclasses import replace

import pytest

from surehand.check.linter import check_path

from .samples import (
    MACHINE,
    MANY_LOADS_REPORT,
    ONE_WORKER,
    SIMPLE_TRANSFORMERS_REPORT,
    SUREHAND,
    archive,
    brief,
    check,
    config,
    entry,
    models,
    snapshot,
    values,
)

KSERVE = "model_store=/mnt/models/model-store\ninference_address=http://0.0.0.0:8085\n"
NO_TOKENS = "disable_token_authorization=true\n"
ALL = "load_models=all\n"


@pytest.fixture
def store(tmp_path):
    return archive(tmp_path / "store" / "m.mar").parent


@pytest.mark.parametrize(
    "text",
    [
        "job_queue_size 5\r\n  number_of_gpu : +1\r! note \\\nenable_metrics_api=FALSE \n",
        "job\\u005fqueue_size=1\\\n  0\n# caf\N{LATIN SMALL LETTER E WITH ACUTE}\n",
        "metrics_mode = Prometheus \ntoken_expiration_min=0.5 \ninstall_py_dep_per_model=no\n",
        "inference_address=HTTPS://0.0.0.0\nmanagement_address=unix:/tmp/m.sock\nkeystore_pass=a#b\n",
        "inference_address=http://127.0.0.1:8085\nmanagement_address=http://127.0.0.1:8085\n",
        "management_address=http://0.0.0.0:8081\ngrpc_inference_address=::\n",
        "metrics_address=http://127.0.0.1:8080\nenable_metrics_api=false\n",
        "metrics_address=http://127.0.0.2:8080\nservice_envelope=kserve\nkeystore=$$HOME$$\n",
        "vmargs=-Xmx4g -XX:+ExitOnOutOfMemoryError \ncors_allowed_methods=GET, POST\n",
        "default_workers_per_model=1\nmodel_store=C:\\models\nkeystore=C:\\\\keys\\\\a.p12\n",
    ],
)
def test_valid_files_are_clean(tmp_path, store, text):
    assert brief(check(config(tmp_path, text + models()), store)) == []


@pytest.mark.parametrize(
    ("line", "found", "phrase", "fixed"),
    [
        ("\ufeffjob_queue_size=5", "error encoding", "BOM", "job_queue_size=5"),
        ("\ufeff# hello", "warning encoding", "BOM", "# hello"),
        ("keystore=cl\xe9.p12", "warning encoding", "Latin-1", None),
        ("job_queue_size=5 ", "error stray-text", "trailing spaces", "job_queue_size=5"),
        ("job_queue_size=\xa05", "error stray-text", "space in front", "job_queue_size=5"),
        ("debug = 'true'", "error stray-text", "quotes", "debug = true"),
        ("debug=\u201ctrue\u201d", "error stray-text", "quotes", "debug=true"),
        ('io_ratio="5"  # few', "error stray-text", "a comment and quotes", "# few\nio_ratio=5"),
        ("keystore=a.p12 # ours", "warning stray-text", "a.p12 # ours", "# ours\nkeystore=a.p12"),
        ('keystore_pass="x"', "warning stray-text", "part of the secret", None),
        ("keystore=C:\\temp\\a.p12", "warning stray-text", "single backslashes", None),
        ("keystore=a\\\nio_ratio=5", "error stray-text", "never set", "keystore=a\nio_ratio=5"),
        ("keystore=C:\\users", "error syntax", "Malformed", None),
        ("job_queue_size=ten", "error bad-value", "whole number", None),
        ("max_request_size=2147483648", "error bad-value", "whole number", None),
        ("number_of_gpu=", "error bad-value", "remove the line", None),
        ("async_logging=yes", "error bad-value", "reads it as false", None),
        ("decode_input_request=True", "error bad-value", "lower case", None),
        ("inference_address=0.0.0.0:8080", "error bad-value", "Invalid binding", None),
        ("inference_address=http://[::]:8080", "error bad-value", "Invalid binding", None),
        ("grpc_inference_address=0.0.0.0:7070", "error bad-value", "host alone", None),
        ("service_envelope=kfserving", "error bad-value", "no worker starts", None),
        ("job_queue_size=0", "warning bad-value", "literally", None),
        ("job_queue_size=$$NO_SUCH$$", "warning unset-variable", "NO_SUCH", None),
        ("job_queue_size=$$A\\ud800$$", "warning unset-variable", "is not set", None),
        ("io_ratio=1\nio_ratio=2", "warning overridden", "line 2", "# io_ratio=1\nio_ratio=2"),
        ("TS_JOB_QUEUE_SIZE=5", "warning ignored-key", "job_queue_size", "job_queue_size=5"),
        ("jobQueueSize=5", "warning ignored-key", "job_queue_size", "job_queue_size=5"),
        ("DISABLE_TOKEN_AUTHORIZATION=true", "warning ignored-key", "write disable_", None),
        ("job_que_size=5", "warning ignored-key", "did you mean job_queue_size", None),
        ("device_type=cpu", "warning ignored-key", "deviceType in the archive's", None),
        ("max_items=5", "warning ignored-key", '"surehand:"', None),
        ("OMP_NUM_THREADS=1", "warning ignored-key", "export", "# OMP_NUM_THREADS=1"),
        ("NUM_WORKERS=4", "warning ignored-key", "minWorkers", "# NUM_WORKERS=4"),
        ("model_store: x", "warning ignored-key", "--model-store", "model_store=x"),
        ("grpc_inference_port=8081", "error port-clash", "management and gRPC inference", None),
        ("inference_address=http://0.0.0.0:8081", "error port-clash", "port 8081", None),
        (f"management_address=http://10.0.0.1\n{NO_TOKENS}", "error open-management", "stop", None),
        (
            f"grpc_management_address=0.0.0.0\nenable_model_api=true\n{NO_TOKENS}",
            "error open-management",
            "their own code",
            None,
        ),
    ],
)
def test_a_faulty_line(tmp_path, store, line, found, phrase, fixed):
    rest = "\n" + models() + "default_workers_per_model=1\n"
    path = config(tmp_path, line + rest)
    report = check(path, store)
    assert brief(report)[0] == f"{found}:1"
    first = report.findings[0]
    assert phrase in f"{first.message} {first.effect} {first.help}"
    assert first.is_fixable == bool(fixed)
    after = check(path, store, fix=True)
    assert path.read_text() == (fixed or line) + rest
    assert not (fixed and after.findings)


@pytest.mark.parametrize(
    ("text", "found", "is_fixed"),
    [
        (snapshot(), [], False),
        (KSERVE + NO_TOKENS + snapshot(), [], False),
        (snapshot().replace(":", "\\:"), [], False),
        (snapshot(minWorkers="1", responseTimeout=None), [], False),
        (snapshot({"alias": entry()}), [], False),
        (ALL + "models={m: {'1.0': {minWorkers: 1}}}", [], False),
        ("load_models=standalone,https://example.com/a.mar", [], False),
        (snapshot(indent=2), ["error multi-line-json:1"], True),
        (snapshot(indent=2).replace("\n", "\\ \n", 3), ["error multi-line-json:1"], True),
        (snapshot(indent=2).strip().replace("\n", "\\\n"), ["warning multi-line-json:1"], True),
        (snapshot().replace("}}}}", "}}}"), ["error bad-json:1"], False),
        (snapshot().replace("}}}}", ",}}}}"), ["error bad-json:1"], True),
        (snapshot().replace("\n", " # ours"), ["error bad-json:1"], True),
        (snapshot().replace("=", "='").replace("\n", "'"), ["error bad-json:1"], False),
        (snapshot().replace(":{", ":\xa0{"), ["warning encoding:1", "error bad-json:1"], True),
        ("model_snapshot={}", ["error bad-json:1"], False),
        ("default_workers_per_model=1\nmodels=", ["error bad-json:2"], True),
        ('default_workers_per_model=1\nmodels={"m":{"batchSize":2}}', ["error bad-json:2"], False),
        ("models={m:{2:{}},m:{1.0:{minWorkers:1}}}", ["error bad-json:1"], False),
        (snapshot(count=0), ["error model-count:1"], True),
        (snapshot(count=2), ["warning model-count:1"], True),
        (snapshot().replace('"modelCount":1,', ""), ["error model-count:1"], True),
        (snapshot(without=["maxWorkers", "defaultVersion"]), ["error missing-field:1"], True),
        (snapshot(without=["marName"]), ["error missing-field:1"], False),
        (snapshot(batchSize="big"), ["error bad-value:1"], False),
        (snapshot(batchSize=True), ["error bad-value:1"], False),
        (snapshot(response_timeout=5), ["warning ignored-key:1"], True),
        (snapshot(batch_size=5), ["warning ignored-key:1"], False),
        (models(jobQueueSize=5), ["warning ignored-key:2"], False),
        (snapshot(file="news.mar"), ["error missing-archive:1"], True),
        ("default_workers_per_model=1\nload_models=m", ["error missing-archive:2"], True),
        ('default_workers_per_model=1\nload_models="all"', ["error stray-text:2"], True),
        ("load_models=a.mar,b.mar", ["error missing-archive:1"] * 2, False),
        (snapshot(version="2"), ["warning unknown-model:1"], False),
        (models(version="1"), ["warning worker-count:1", "error unknown-model:2"], True),
        (models("other"), ["warning worker-count:1", "error unknown-model:2"], True),
        (ALL + "models={m:{1.0:{minWorkers:1}},old:{1:{}}}", ["warning unknown-model:2"], False),
        (snapshot() + models(), ["warning overridden:2", "warning overridden:3"], False),
        (snapshot() + "default_response_timeout=600", ["warning overridden:2"], False),
        (models() + "default_workers_per_model=4", ["warning overridden:3"], False),
        (ALL, ["warning worker-count:1"], False),
        (snapshot(minWorkers=0), ["warning worker-count:1"], False),
        (snapshot(minWorkers=2), ["warning worker-count:1"], False),
        (models().replace("all", "m.mar,m.mar"), ["error duplicate-model:1"], False),
        (models(batchSize=2) + "service_envelope=kserve", ["error envelope:3"], False),
        (models(batchSize=2) + "service_envelope=json", ["warning envelope:3"], False),
        (KSERVE + snapshot(), ["warning kserve-wrapper:1"], False),
        (KSERVE + NO_TOKENS + snapshot().replace('"', "'"), ["error kserve-wrapper:4"], False),
        (
            KSERVE + NO_TOKENS + snapshot(batchSize=2) + "enable_envvars_config=true",
            ["warning envelope:5"],
            False,
        ),
    ],
)
def test_models_and_snapshots(tmp_path, store, text, found, is_fixed):
    path = config(tmp_path, text)
    assert brief(check(path, store)) == found
    assert brief(check(path, store, fix=True)) == ([] if is_fixed else found)
    assert (path.read_text() != text) == is_fixed


def test_the_report_with_four_ignored_keys_and_the_wrong_file(tmp_path):
    store = archive(tmp_path / "store" / "model.mar").parent
    path = config(tmp_path, SIMPLE_TRANSFORMERS_REPORT)
    ignored = [f"warning ignored-key:{line}" for line in (3, 4, 5, 6)]
    assert brief(check(path, store)) == [*ignored, "error missing-archive:7"]
    assert brief(check(path, store, fix=True)) == []


def test_the_report_with_a_worker_for_each_cpu(tmp_path):
    store = archive(tmp_path / "store" / "testmodel.mar").parent
    path = config(tmp_path, MANY_LOADS_REPORT)
    before = check(path, store)
    assert brief(before) == [
        *("warning open-management:2", "warning ignored-key:3"),
        *("warning worker-count:4", "error unknown-model:6"),
    ]
    assert [values(before.models[0])[name] for name in ("minWorkers", "batchSize")] == [12, 1]
    assert "warning unknown-model:6" in brief(check(path))  # A guess, without the store
    assert brief(check(path, store, fix=True)) == ["warning open-management:2"]
    mended = MANY_LOADS_REPORT.replace("newmodel", "testmodel").replace("_format", "_mode")
    assert path.read_text() == mended


@pytest.mark.parametrize(
    ("text", "found"),
    [
        (models(batchSize=2), "warning overridden:2"),
        (ALL + "default_response_timeout=600", "warning overridden:2"),
        (snapshot(batchSize=2), "warning overridden:3"),
    ],
)
def test_an_archives_yaml_against_the_config(tmp_path, text, found):
    store = archive(tmp_path / "store" / "m.mar", yaml=ONE_WORKER + "batchSize: 8").parent
    assert brief(check(config(tmp_path, text), store)) == [found]


def test_a_variable_wins_only_if_the_file_allows_it(tmp_path, store, monkeypatch):
    monkeypatch.setenv("TS_DEFAULT_WORKERS_PER_MODEL", "5")
    text = "default_workers_per_model=2\n" + ALL
    assert values(check(config(tmp_path, text), store).models[0])["minWorkers"] == 2
    report = check(config(tmp_path, text + "enable_envvars_config=true"), store)
    assert (brief(report), values(report.models[0])["minWorkers"]) == (["warning overridden:1"], 5)


@pytest.mark.parametrize(("allowed", "workers"), [(8, 4), (3, 3), (0, 12)])
def test_with_gpus_the_default_is_a_worker_for_each(tmp_path, store, allowed, workers):
    path = config(tmp_path, f"{ALL}number_of_gpu={allowed}")
    [model] = check_path(path, store, machine=replace(MACHINE, gpus=4)).models
    assert values(model)["minWorkers"] == workers


def test_an_old_snapshot(tmp_path, store):
    (tmp_path / "logs/config").mkdir(parents=True)
    old = tmp_path / "logs/config/20240101000000000-shutdown.cfg"
    old.write_text("tsConfigFile=x\nversion=0.12.0\n" + snapshot())
    assert brief(check(config(tmp_path, snapshot()), store)) == ["warning old-snapshot"]
    assert brief(check(old, store)) == []


@pytest.mark.parametrize(("workers", "found"), [(3, []), (4, ["warning memory:2"])])
def test_workers_times_size(tmp_path, workers, found):
    with (archive(tmp_path / "store" / "m") / "weights.bin").open("wb") as file:
        file.truncate(2_000_000_000)
    path = config(tmp_path, models(minWorkers=workers, maxWorkers=workers))
    assert brief(check(path, tmp_path / "store")) == found


@pytest.mark.parametrize(
    "line",
    [
        "disable_token_authorization=true # for now",
        'disable_token_authorization="true"',
        "\ufeffdisable_token_authorization=true",
        "keystore=a\\\ndisable_token_authorization=true",
        "enable_model_api=true ",
        "install_py_dep_per_model='true'",
        "TS_ENABLE_ENVVARS_CONFIG=true",
        "MANAGEMENT_ADDRESS=http://0.0.0.0:8081",
        "\ufeffmanagement_address=http://0.0.0.0:8081",
        "grpc_management_address=0.0.0.0 # all",
    ],
)
def test_no_fix_lowers_a_guard_or_opens_a_port(tmp_path, store, line):
    path = config(tmp_path, f"{line}\n{models()}")
    report = check(path, store, fix=True)
    assert (report.fixed, path.read_text()) == ([], f"{line}\n{models()}")
    assert not report.findings[0].is_fixable


def test_a_fix_is_made_beside_what_is_open_already(tmp_path, store):
    rest = f"{NO_TOKENS}metrics_address=http://127.0.0.1:9000"
    path = config(tmp_path, f"io_ratio=5 \n{rest} \n{models()}")
    assert brief(check(path, store, fix=True)) == []
    assert path.read_text() == f"io_ratio=5\n{rest}\n{models()}"


def test_any_envelope_before_a_surehand_handler(tmp_path):
    store = archive(tmp_path / "store" / "m.mar", handler=SUREHAND).parent
    path = config(tmp_path, "service_envelope=body\n" + models())
    assert brief(check(path, store)) == ["error envelope:1"]
    assert brief(check(path, store, fix=True)) == []


@pytest.mark.parametrize("start", [ALL, ALL + "models={}\n", ALL + 'models={"a":{"1.0":{}}}\n'])
def test_fix_moves_a_stray_setting_to_every_model(tmp_path, start):
    store = archive(tmp_path / "store" / "a.mar").parent
    archive(store / "b.mar", name='b\xe9"\\', yaml="batchSize: 2")
    report = check(config(tmp_path, start + "NUM_WORKERS=3\nbatch_size=8"), store, fix=True)
    assert report.findings == []
    got = [(values(each)["minWorkers"], values(each)["batchSize"]) for each in report.models]
    assert got == [(3, 8), (3, 2)]


def test_fix_does_not_choose_between_archives(tmp_path, store):
    archive(store / "other.mar")
    for text in (snapshot({"news": entry("news.mar")}), models("news")):
        path = config(tmp_path, text)
        assert check(path, store, fix=True).errors == 1
        assert path.read_text() == text


def test_fix_keeps_comments_inside_json_that_it_joins(tmp_path, store):
    table = json.dumps({"m": {"1.0": {"minWorkers": 1}}}, indent=2)
    path = config(tmp_path, "models=" + table.replace("\n", "\n  # why\n", 1) + "\n" + ALL)
    assert brief(check(path, store, fix=True)) == []
    assert path.read_text() == '# why\nmodels={"m": {"1.0": {"minWorkers": 1}}}\n' + ALL


def test_json_over_several_lines_with_a_last_comma(tmp_path, store):
    path = config(tmp_path, ALL + 'models={\n  "m": {"1.0": {\n    "minWorkers": 1,\n  }},\n}\n')
    assert "comma" in check(path, store).findings[-1].help
    assert brief(check(path, store, fix=True)) == []
    assert path.read_text() == ALL + 'models={"m": {"1.0": {"minWorkers": 1}}}\n'


@pytest.mark.parametrize(
    ("text", "help"),
    [
        (models(responseTimeout=9), "remove it, or change responseTimeout in models, which wins"),
        (snapshot(), "set responseTimeout in model_snapshot"),
    ],
)
def test_nobody_is_told_to_set_what_is_set(tmp_path, store, text, help):
    [finding] = check(config(tmp_path, text + "default_response_timeout=600"), store).findings
    assert finding.help == help
