"""Metrics, request ids and logs, on both servers."""

import json
import re
import sys

import grpc
import pytest
from kserve.protocol.grpc.grpc_predict_v2_pb2_grpc import GRPCInferenceServiceStub

from support.counting import COUNTING, ESCAPED_FORGERY, check_counts, expect
from support.probes import PROBE, infer_request
from support.servers import REPO, SUREHAND, at_once, pack, running, serve
from surehand.cli.ports import free_ports
from surehand.core.telemetry import Metric


@pytest.fixture(params=["built_in", "torchserve", "kserve_model"])
def server(request):
    return request.getfixturevalue(request.param)


def test_the_same_metrics_on_each_server(server):
    def read():
        return {
            "items": server.metric("chunk_items_sum", model="model"),
            "chunks": server.metric("chunk_items_count"),
            "padded": server.metric("padding_share_count"),
            "model": server.metric("model_seconds_sum"),
            "queued": server.metric("queue_seconds_count"),
            "timed": server.metric("request_seconds_count"),
            "backoffs": server.metric("memory_backoffs_total"),
            **{code: server.metric("requests_total", code=code) for code in codes},
        }

    def refused():
        return server.metric("requests_total", code="too_large")

    codes = ("ok", "invalid_input", "model_failed")
    for _ in range(2):  # TorchServe reports in rounds. Two rounds flush the earlier tests' values.
        count = refused()
        server.v1([0] * 5001)
        server.wait_for(lambda count=count: refused() > count, "a round of metrics")
    before = read()
    server.predict([0] * 20, pause=0.05)
    server.v1(["refuse"])
    server.v1(["raise"])
    expected = {"items": 22, "chunks": 4, "padded": 4, "queued": 3, "timed": 3}
    expected.update(dict.fromkeys(codes, 1))

    def change():
        return {name: value - before[name] for name, value in read().items()}

    server.wait_for(lambda: change().items() >= expected.items(), f"{expected}")
    assert change()["model"] >= 0.1
    server.predict(["hungry"] * 8)
    server.wait_for(lambda: change()["backoffs"] == 1, "the back-off")
    server.predict([0] * 2000)  # The budget recovers, for the tests that follow.
    assert server.metric("loads_total", outcome="ok", model="model") == 1


def test_a_handlers_metrics_add_up_across_workers_and_restarts():
    with serve(COUNTING, "--workers", 2) as server:
        expect(server, "imports_total", 2, model="counting")  # No request has come yet.
        check_counts(server, model="counting")
        expect(server, "signed_sum", -2, Hostname="a")
        assert len(set(server.predict(["b"] * 1000))) == 2
        expect(server, "words_total", 1000, word="b")
        assert server.v1(["die"]).json()["code"] == "worker_died"
        server.predict(["b"])
        expect(server, "words_total", 1001, word="b")


@pytest.mark.slow
def test_a_handlers_metrics_on_torchserve(tmp_path):
    with serve(pack(COUNTING, tmp_path), "--workers", 2, host="torchserve") as server:
        expect(server, "imports_total", 2, model="model")
        check_counts(server, ESCAPED_FORGERY, "(empty)", model="model")
        at_once(server.v1, [[f"refuse{number}"] for number in range(220)])
        server.wait_for(lambda: server.metric("requests_total", code="overflow") >= 20, "overflow")
        expect(server, "signed_bucket", 2, le="0.0", exported_Hostname="a")
        assert "signed_sum is too high" in server.log
        assert "Failed to parse" not in server.log


@pytest.mark.slow
def test_two_kserve_models_in_one_process_answer_and_count_apart():
    (port,) = free_ports(1)
    with running([sys.executable, COUNTING.with_name("two_kserve_models.py"), port]) as server:
        server.url = f"http://127.0.0.1:{port}"
        for server.name in ("first", "second"):
            server.wait_for(lambda: server.get(f"/v2/models/{server.name}/ready").is_success, "it")
        assert server.post("/invocations?model_name=second", json=["second"]).status_code == 404
        at_once(
            lambda name: server.post(f"/predictions/{name}", json=[name] * 100),
            ["first", "second"] * 16,
        )
        for name in ("first", "second"):
            expect(server, "words_total", 1600, word=name, model=name)
            expect(server, "level", -2e20, model=name)


def test_an_answer_has_its_id_and_times_and_the_log_has_the_id_but_no_input(server):
    times = server.v1(["private words"], pause=0.05).headers["server-timing"]
    queue, model, total = map(float, re.findall(r"dur=([\d.]+)", times))
    assert 50 <= model <= total - queue + 0.2
    server.v1([0], pause="private words")
    failed = server.v1(["private words", "raise"])
    request_id = failed.headers["x-request-id"]
    line = f"A request failed. request_id={request_id} model=model code=model_failed items=2"
    server.wait_for(lambda: line in server.log, "the request's line")
    assert re.search(f"Probe.predict raised RuntimeError.* request_id={request_id}", server.log)
    assert "private words" not in server.log


def test_a_callers_own_id_is_kept_unless_it_could_forge_a_log_line(built_in):
    def id_for(offered, path="/predictions/{}"):
        response = built_in.post(path, json=[1], headers={"X-Request-ID": offered})
        return response.headers["x-request-id"]

    assert id_for("abc-1") == id_for("abc-1", "/predictions/nobody") == "abc-1"
    for offered in ("a code=ok", "é".encode(), "a" * 200):
        assert re.fullmatch("[0-9a-f]{32}", id_for(offered))
    with grpc.insecure_channel(built_in.grpc_address, [("grpc.enable_http_proxy", 0)]) as channel:
        infer = GRPCInferenceServiceStub(channel).ModelInfer
        _, call = infer.with_call(infer_request(built_in, "BYTES", [1], bytes_contents=[b"a"]))
        assert dict(call.trailing_metadata())["x-request-id"] == "id-1"
        with pytest.raises(grpc.RpcError) as refusal:
            infer(infer_request(built_in, "BYTES", [2]), metadata=[("x-request-id", "abc-2")])
        assert dict(refusal.value.trailing_metadata())["x-request-id"] == "abc-2"


def test_with_json_logs_every_line_is_json_even_a_hangs_stack():
    (port,) = free_ports(1)
    flags = ["--port", port, "--set", "chunk_timeout=0.5", "--set", "log_level=debug"]
    with running(
        [*SUREHAND, "serve", PROBE, *flags], env={"SUREHAND_LOG_FORMAT": "JSON"}
    ) as server:
        server.name, server.url = "probe", f"http://127.0.0.1:{port}"
        server.wait_for(lambda: "Press Ctrl-C" in server.log, "the server")
        ids = [server.v1([word]).headers["x-request-id"] for word in ("fine", "raise", "hang")]
        records = [json.loads(line) for line in server.log.splitlines()]
    codes = {each["request_id"]: each["code"] for each in records if "code" in each}
    assert [codes[each] for each in ids] == ["ok", "model_failed", "deadline_exceeded"]
    assert any("in obey" in each.get("traceback", "") for each in records)
    assert any("in wait_for_ever" in each["message"] for each in records)


def test_the_manual_lists_every_metric(built_in):
    listed = set(
        re.findall(r"^\| `(surehand_\w+)", (REPO / "docs/guides/metrics.md").read_text(), re.M)
    )
    gauges = re.findall(
        r"^# TYPE (surehand_\w+)(?<!_created) gauge", built_in.get("/metrics").text, re.M
    )
    assert listed == {metric.full_name for metric in Metric} | set(gauges)
