"""What the check predicts, against what the real TorchServe's management API reports."""

import itertools
import json
import sys
from contextlib import contextmanager

import pytest

from support.servers import running, stock_torchserve, wait_for
from surehand.check.linter import check_path
from surehand.cli.ports import free_ports

from .samples import (
    MANY_LOADS_REPORT,
    ONE_WORKER,
    QUICK_JVM,
    SIMPLE_TRANSFORMERS_REPORT,
    archive,
    brief,
    config,
    entry,
    models,
    snapshot,
    values,
)

pytestmark = pytest.mark.slow

YAMLS = (
    None,
    "handler: {}",
    "minWorkers: 1\nmaxWorkers: 3\nbatchSize: 5\nmaxBatchDelay: 7\nresponseTimeout: 33",
    "minWorkers: 3\nbatchSize: 0\nmaxBatchDelay: 0\nresponseTimeout: 0\njobQueueSize: 9",
    "minWorkers: 0\nmaxWorkers: 1\nbatchSize: '6'\nmaxBatchDelay: 1.5\nstartupTimeout: 0x400",
    "minWorkers: 2\nmaxWorkers: 1\nbatch_size: 3\nbatchSize: 2\nbatchSize: 010",
)
ENTRIES = (
    None,
    {"minWorkers": 1, "maxWorkers": 4, "batchSize": 9, "maxBatchDelay": 11, "responseTimeout": 44},
    {"minWorkers": "1", "batchSize": 2.9, "maxBatchDelay": 0, "startupTimeout": 500},
)


@pytest.fixture(autouse=True)
def _quick_jvm(monkeypatch):
    monkeypatch.setenv("JAVA_TOOL_OPTIONS", QUICK_JVM)


@contextmanager
def as_predicted(path, store, env):
    report = check_path(path, store)
    text = path.read_text()
    with stock_torchserve(store, report.models[0].name, text, env=env) as server:
        listed = server.http.get(f"{server.management_url}/models?limit=100").json()["models"]
        assert {each["modelName"] for each in listed} == {model.name for model in report.models}
        for model in report.models:
            url = f"{server.management_url}/models/{model.name}/{model.version}"
            [real] = server.http.get(url).json()
            real["jobQueueSize"] = real["jobQueueStatus"]["remainingCapacity"]
            assert values(model) == {name: real[name] for name in model.settings}, model.name
            assert len(real["workers"]) == real["minWorkers"]
        yield server, report


def test_load_models_with_every_source_of_settings(tmp_path, without_torch):
    store, table = tmp_path / "store", {}
    endings = itertools.cycle([".mar", ".tar.gz", "", ".mar"])
    for number, (yaml, fields) in enumerate(itertools.product(YAMLS, ENTRIES)):
        archive(store / f"file{number}{next(endings)}", f"m{number}", yaml=yaml)
        table.update({f"m{number}": {"1.0": fields}} if fields else {})
    archive(store / "other.mar", version="1")
    archive(store / "unreadable.mar", yaml="batchSize: 3\na: [")
    table["other"] = {"1.0": ENTRIES[1]}
    text = f"load_models : ALL\r\nmodels={json.dumps(table)}\r\ndefault_response_timeout 77\r\n"
    text += "default_startup_timeout=\\\n  6\\u00300\njob_queue_size=5\njob_queue_size=21\n"
    text += "default_workers_per_model=1\n"
    with as_predicted(config(tmp_path, text), store, without_torch) as (_, report):
        assert len(report.models) == 20


def test_aliases_variables_and_a_worker_for_each_cpu(tmp_path, without_torch, monkeypatch):
    store = tmp_path / "store"
    for name in "abc":
        archive(store / f"{name}.mar")
    archive(store / "unnamed-1.mar", modelName=None, modelVersion=None)
    text = (
        "load_models=x=a.mar,y=b.mar,gone.mar, c.mar,unnamed-1.mar\nenable_envvars_config=true\n"
        "models={x:{'1.0':{minWorkers=1;batchSize:3}}, /* b */ b:{1.0:{batchSize:4}}}\n"
    )
    monkeypatch.setenv("TS_DEFAULT_RESPONSE_TIMEOUT", "55")
    with as_predicted(config(tmp_path, text), store, without_torch) as (_, report):
        assert [model.name for model in report.models] == ["x", "y", "unnamed_1"]


def test_a_snapshot(tmp_path, without_torch):
    store, table = tmp_path / "store", {}
    for number, yaml in enumerate(YAMLS):
        archive(store / f"m{number}.mar", version="2.0", yaml=yaml)
        table[f"plain{number}"] = entry(
            f"m{number}.mar", maxBatchDelay=0, minWorkers=1 - number % 2
        )
        table[f"full{number}"] = entry(f"m{number}.mar", **ENTRIES[1], startupTimeout="300")
    text = snapshot(table, count=1) + models("plain0", batchSize=8) + "default_response_timeout=9\n"
    with as_predicted(config(tmp_path, text), store, without_torch) as (_, report):
        assert len(report.models) == 12


@pytest.mark.parametrize(
    ("text", "file", "name", "batch_size"),
    [
        (SIMPLE_TRANSFORMERS_REPORT, "model.mar", "news", 8),
        (MANY_LOADS_REPORT, "testmodel.mar", "testmodel", 4),
        ("load_models=all\nNUM_WORKERS=1\nbatch_size=6\n", "m.mar", "m", 6),
    ],
)
def test_reported_configs_run_as_meant_once_fixed(
    tmp_path, without_torch, text, file, name, batch_size
):
    path, store = config(tmp_path, text), archive(tmp_path / "store" / file).parent
    assert check_path(path, store, fix=True).errors == 0
    with as_predicted(path, store, without_torch) as (server, report):
        [model] = report.models
        assert (model.name, values(model)["minWorkers"]) == (name, 1)
        assert values(model)["batchSize"] == batch_size
        assert server.post("/predictions/{}", content="hello").text == "ok"


@pytest.mark.parametrize(
    ("text", "yaml", "code", "logged"),
    [
        (models() + "job_queue_size=10 \n", None, "stray-text", "For input string"),
        (snapshot(indent=1), None, "multi-line-json", "JsonSyntaxException"),
        (snapshot(file="gone.mar"), None, "missing-archive", "not found in model store"),
        (snapshot(without=["batchSize"]), None, "missing-field", "NullPointerException"),
        (models(batchSize="big"), None, "bad-value", "For input string"),
        (models(), "# nothing\n", "empty-yaml", "NullPointerException"),
        ("grpc_management_port=METRICS\n", None, "port-clash", "Address already in use"),
        (models(), "- a\n", "syntax", "ClassCastException"),
        ("# caf\xe9\n", ONE_WORKER, "encoding", "UnicodeDecodeError"),
    ],
)
def test_what_is_said_to_stop_the_server_does(tmp_path, text, yaml, code, logged):
    store = archive(tmp_path / "store" / "m.mar", yaml=yaml).parent
    ports = free_ports(5)
    text = text.replace("METRICS", str(ports[2]))
    apis = ("inference", "management", "metrics")
    moved = [f"{api}_address=http://127.0.0.1:{ports.pop()}\n" for api in apis]
    moved += [f"grpc_{api}_port={ports.pop()}\n" for api in apis[:2]]
    path = config(tmp_path, "".join([*moved, text]).encode("latin-1"))
    report = check_path(path, store)
    assert [each.code for each in report.findings if each.is_fatal] == [code], brief(report)
    command = [sys.executable, "-m", "ts.model_server", "--start", "--foreground", "--ncs"]
    command += ["--ts-config", path, "--model-store", store]
    with running(command, tmp_path, {"TEMP": str(tmp_path), "TMPDIR": str(tmp_path)}) as server:
        wait_for(lambda: server.process.poll() is not None, "TorchServe to stop", seconds=40)
        assert logged in server.log
