"""The metrics of TorchServe's front end, after the same traffic on TorchServe and on surehand."""

import re
import shutil
import time
from pathlib import Path

import psutil
import pytest
import ts
import yaml
from check.samples import archive

from classic.managed import FILES
from classic.stores import HANDLERS
from support.servers import at_once
from support.torchserve_grpc import call

pytestmark = pytest.mark.slow

DECLARED = yaml.safe_load((Path(ts.__file__).parent / "configs/metrics.yaml").read_text())
FAMILIES = {
    each["name"]: (kind, each["dimensions"])
    for kind, families in DECLARED["ts_metrics"].items()
    for each in families
    if not each["name"].startswith("GPU")
}
RESPONSES = ("Requests2XX", "Requests4XX", "Requests5XX")
CLASHING = """
def handle(data, context):
    context.metrics.add_size("MemoryUsed", 7)
    return data and ["fine"]
"""


def scrape(server, *names):
    return server.http.get(server.metrics_url, params={"name[]": names}).text


def series(text):
    """Each series as it is written, and its value. A worker's number differs."""
    text = re.sub(r'"W-\d+-', '"W-', text)
    lines = (line.rpartition(" ") for line in text.splitlines() if not line.startswith("#"))
    return {key: float(value) for key, _, value in lines}


def about(server, model):
    everything = series(scrape(server, *FAMILIES))
    return {key: value for key, value in everything.items() if re.search(f'["-]{model}["_]', key)}


def responses(server):
    found = {key.partition("{")[0]: n for key, n in series(scrape(server, *RESPONSES)).items()}
    return [found.get(name, 0) for name in RESPONSES]


def manage(server, method, path):
    response = server.http.request(method, f"{server.management_url}/models{path}")
    assert response.status_code == 200, response.text


@pytest.fixture(scope="module")
def moody(managed):
    """Two versions of the model `counted`, which does what each request tells it to."""
    store, handler = managed.surehand.folder / "model-store", (HANDLERS / "moody.py").read_text()

    def register(server):
        for version in ("1.0", "2.0"):
            manage(server, "POST", f"?url=counted-{version}&initial_workers=1")

    for version in ("1.0", "2.0"):
        archive(store / f"counted-{version}", "counted", version, handler=handler, files=FILES)
    at_once(register, managed)
    yield managed
    for version in ("2.0", "1.0"):
        for server in managed:
            manage(server, "DELETE", f"/counted/{version}")
        shutil.rmtree(store / f"counted-{version}")


def test_the_same_traffic_gives_the_same_series_and_counts(moody):
    def drive(server):
        before = responses(server)
        for path, order in [
            ("/predictions/counted", {}),
            ("/v1/models/counted:predict", {}),
            ("/invocations?model_name=counted", {"status": [302]}),
            ("/predictions/counted/1.0", {"raise": "value"}),
            ("/predictions/counted/1.0", {"refuse": ["No", 422]}),
            ("/predictions/counted/2.0", {"status": [400]}),
            ("/predictions/counted/3.0", {}),
            ("/predictions/counted_not", {}),
            ("/nowhere", {}),
        ]:
            server.post(path, json=order)
        for version in ("", "1.0", "3.0"):
            inputs = {"data": b"{}"}
            call(server, "Predictions", model_name="counted", model_version=version, input=inputs)
        server.get("/ping")
        manage(server, "GET", "/counted")
        counts = [now - then for now, then in zip(responses(server), before, strict=True)]
        found = about(server, "counted")
        return counts, {key: "requests_total" not in key or n for key, n in found.items()}

    theirs, ours = at_once(drive, moody)
    assert ours == theirs
    counts, found = ours
    assert counts == [5, 5, 2]
    assert [n for key, n in sorted(found.items()) if "requests_total" in key] == [3, 1, 4]


def test_the_times_have_torchserves_units(moody, tmp_path):
    def measure(name):
        server, gate = getattr(moody, name), tmp_path / name
        before = series(scrape(server))

        def act(step):
            if step == "hold":
                return server.post("/predictions/counted", json={"hold": str(gate)})
            server.wait_for(gate.with_suffix(".reached").exists, "the worker to be held")
            if step == "queue":
                return server.post("/predictions/counted", json={})
            described = f"{server.management_url}/models/counted"
            server.wait_for(lambda: '"pendingRequests": 1' in server.http.get(described).text, "it")
            time.sleep(0.3)
            return gate.touch()

        started = time.monotonic()
        at_once(act, ["hold", "queue", "release"])
        seconds, after = time.monotonic() - started, series(scrape(server))

        def rise(metric):
            start = f'{metric}{{model_name="counted",model_version="default"'
            [key] = [key for key in after if key.startswith(start)]
            return (after[key] - before.get(key, 0)) / 1e6

        [latest_wait] = series(scrape(server, "QueueTime")).values()
        assert 0.6 <= rise("ts_inference_latency_microseconds") <= 2 * seconds
        assert 0.3 <= rise("ts_queue_latency_microseconds") <= seconds
        assert 0.3 <= latest_wait / 1000 <= seconds
        loads = [ms for key, ms in about(server, "counted").items() if "WorkerLoadTime" in key]
        assert 10 < min(loads) <= max(loads) < 120_000

    at_once(measure, moody._fields)


def test_each_metric_has_the_declared_type_and_labels(moody):
    for server in moody:
        for order in ({}, {"status": [400]}, {"status": [500]}):
            server.post("/predictions/counted", json=order)
    theirs, ours = (scrape(server) for server in moody)
    for name, (kind, labels) in FAMILIES.items():
        assert f"# TYPE {name} {kind}\n" in theirs
        assert f"# TYPE {name} {kind}\n" in ours
        assert re.findall(r'(\w+)="', re.search(rf"(?m)^{name}{{.*", ours)[0]) == labels
    for name in (*RESPONSES, "QueueTime", "WorkerThreadTime"):
        assert len({tuple(series(scrape(server, name))) for server in moody}) == 1


def test_the_machines_gauges_have_torchserves_units(managed):
    found = {key.partition("{")[0]: n for key, n in series(scrape(managed.surehand)).items()}
    memory, disk = psutil.virtual_memory().total / 2**20, shutil.disk_usage("/").total / 2**30
    assert 100 * (1 - found["MemoryAvailable"] / memory) == pytest.approx(
        found["MemoryUtilization"], abs=0.1
    )
    assert 10 < found["MemoryUsed"] < memory
    assert disk / 1024 < found["DiskUsage"] + found["DiskAvailable"] <= disk + 0.001
    assert 0 <= found["CPUUtilization"] <= 100


def test_a_filter_gives_the_same_lines_in_the_same_format(managed):
    accept = {"accept": "application/openmetrics-text;version=1.0.0,text/plain;q=0.5"}
    theirs, ours = (
        server.http.get(f"{server.metrics_url}?name[]=Requests2XX&name[]=absent", headers=accept)
        for server in managed
    )
    assert ours.headers["content-type"] == theirs.headers["content-type"]
    assert list(series(ours.text)) == list(series(theirs.text))
    assert len(series(ours.text)) == 1
    assert [scrape(server, "absent") for server in managed] == ["", ""]


def test_an_unregistered_version_leaves_no_series(managed):
    server = managed.surehand

    def versions():
        return set(re.findall(r'(?:version="|gone_)([\w.]+)', "".join(about(server, "gone"))))

    for file in ("m.mar", "m2.mar"):
        manage(server, "POST", f"?url={file}&model_name=gone&initial_workers=1")
    for path in ("gone", "gone/1.0", "gone/2.0"):
        assert server.post(f"/predictions/{path}").status_code == 200
    assert versions() == {"default", "1.0", "2.0"}
    manage(server, "DELETE", "/gone/2.0")
    assert versions() == {"default", "1.0"}
    manage(server, "DELETE", "/gone")
    assert "gone" not in scrape(server)


def test_a_handlers_metric_keeps_a_name_that_the_server_has_too(managed):
    """Prometheus refuses a whole scrape in which a name is declared twice."""
    server, folder = managed.surehand, managed.surehand.folder / "model-store/clashing"
    archive(folder, handler=CLASHING, files=FILES)
    manage(server, "POST", "?url=clashing&initial_workers=1")
    try:
        server.post("/predictions/clashing")
        server.wait_for(lambda: list(series(scrape(server, "MemoryUsed")).values()) == [7], "it")
        assert scrape(server).count("# TYPE MemoryUsed ") == 1
    finally:
        manage(server, "DELETE", "/clashing")
        shutil.rmtree(folder)
