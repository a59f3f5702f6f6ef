"""Admission on the built-in server: the API key, the queue and the size limits."""

import gzip
import json
import resource
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import grpc
import httpx
import pytest
from kserve.protocol.grpc import grpc_predict_v2_pb2 as pb
from kserve.protocol.grpc.grpc_predict_v2_pb2_grpc import GRPCInferenceServiceStub

from support.probes import PROBE, infer_request, marks, probe
from support.projects import assert_plain_error
from support.servers import at_once, sending, surehand, wait_for

KEY = "s3cret/key"
BEARER = f"Authorization: Bearer {KEY}"
LIMITS = {"max_queue": 400, "max_queue_bytes": "3MB", "max_body_bytes": "4MB", "timeout": 5}
MEMORY_CAP = 1_000_000_000


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    flags = [f"--set={key}={value}" for key, value in LIMITS.items()]
    env = {"SUREHAND_API_KEY": f"{KEY}\n"}
    with probe(tmp_path_factory.mktemp("admission"), *flags, env=env) as server:
        resource.prlimit(server.process.pid, resource.RLIMIT_DATA, (MEMORY_CAP, MEMORY_CAP))
        server.http.headers["authorization"] = f"Bearer {KEY}"
        yield server


@contextmanager
def stub_for(server):
    with grpc.insecure_channel(server.grpc_address, [("grpc.enable_http_proxy", 0)]) as channel:
        yield GRPCInferenceServiceStub(channel)


def one_number(server):
    return infer_request(server, "INT64", [1], int64_contents=[1])


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({}, 401),
        ({"authorization": "Bearer"}, 401),
        ({"authorization": f"Bearer {KEY}x"}, 401),
        ({"authorization": f"Basic {KEY}"}, 401),
        ({"x-api-key": "é".encode()}, 401),
        ({"Authorization": f"bearer  {KEY}"}, 200),
        ({"X-API-Key": KEY}, 200),
    ],
)
def test_the_key_on_rest(server, headers, status):
    with httpx.Client(base_url=server.url, headers=headers, trust_env=False) as http:
        response = http.post("/predictions/probe", json=[1])
        assert response.status_code == http.get("/v2/models/probe").status_code == status
        if status == 401:
            assert response.json()["code"] == "unauthorized"
            assert response.headers["www-authenticate"] == "Bearer"
        for path in ["/ping", "/v2/health/live", "/v2/health/ready", "/v2/models/probe/ready"]:
            assert http.get(path).status_code == 200


def test_the_key_on_grpc(server):
    with stub_for(server) as stub:
        assert stub.ServerLive(pb.ServerLiveRequest()).live
        assert stub.ModelReady(pb.ModelReadyRequest(name="probe")).ready
        for metadata in ([], [("authorization", "Bearer no")]):
            with pytest.raises(grpc.RpcError) as refusal:
                stub.ModelInfer(one_number(server), metadata=metadata)
            assert refusal.value.code() == grpc.StatusCode.UNAUTHENTICATED
        assert stub.ModelInfer(one_number(server), metadata=[("x-api-key", KEY)]).outputs


def test_the_key_reaches_neither_the_log_nor_the_handler(server):
    assert KEY not in server.log + json.dumps(server.predict(["environment"]))
    assert '-H "Authorization: Bearer $SUREHAND_API_KEY"' in server.log


@pytest.mark.parametrize(
    ("sent", "seen"),
    [
        ([("authorization", f"Bearer {KEY}")], {}),
        ([("x-api-key", KEY), ("x-api-key", KEY)], {}),
        ([("x-api-key", KEY), ("authorization", "Bearer me")], {"authorization": "Bearer me"}),
    ],
)
def test_a_header_that_holds_the_key_is_not_in_the_request(server, sent, seen):
    url = f"{server.url}/predictions/probe"
    over_rest = httpx.post(url, json="request", headers=sent, trust_env=False).json()["headers"]
    with stub_for(server) as stub:
        request = infer_request(server, "BYTES", [1], bytes_contents=[b"request"])
        output = stub.ModelInfer(request, metadata=sent).outputs[1]
    for headers in (over_rest, json.loads(output.contents.bytes_contents[0])):
        assert {name: headers[name] for name, _ in sent if name in headers} == seen


@pytest.mark.parametrize(
    ("key", "host", "said"),
    [(" ", "kserve", "not be empty"), (KEY, "torchserve", "only on the built-in server")],
)
def test_a_key_that_would_guard_nothing_is_an_error(key, host, said):
    result = surehand("serve", PROBE, "--server", host, "--port", 0, env={"SUREHAND_API_KEY": key})
    assert_plain_error(result, said)


def test_a_queue_full_of_items_refuses_on_rest_and_grpc(server):
    with ThreadPoolExecutor() as threads, stub_for(server) as stub:
        accepted = threads.submit(server.predict, ["dawdle"] * 8 + [0] * 500, mark="full")
        server.wait_for(lambda: marks(server, "full"), "the request to begin")
        refused = server.v1([1])
        with pytest.raises(grpc.RpcError) as refusal:
            stub.ModelInfer(one_number(server), metadata=[("x-api-key", KEY)])
        assert len(accepted.result()) == 508
    assert (refused.status_code, refused.headers["retry-after"]) == (429, "1")
    assert "max_queue is 400" in refused.json()["error"]
    assert refusal.value.code() == grpc.StatusCode.RESOURCE_EXHAUSTED


def test_bytes_count_as_they_arrive_and_after_decompression(server):
    text = json.dumps(["a" * 2_000_000]).encode()
    with sending(server, text, head=f"{BEARER}\r\nContent-Length: 3000000"):
        server.wait_for(lambda: server.metric("queue_bytes") == len(text), "the half-sent body")
        for request in [
            {"content": text},
            {"content": iter([text])},
            {"content": gzip.compress(text), "headers": {"content-encoding": "gzip"}},
        ]:
            assert "max_queue_bytes" in server.post("/predictions/{}", **request).json()["error"]
        assert server.predict([1]) == [1]
    server.wait_for(lambda: server.metric("queue_bytes") == 0, "its room to be given back")
    assert len(server.predict(["a" * 3_500_000])[0]) == 3_500_000  # An empty queue admits it.


def test_a_body_past_the_limit_is_refused_before_it_is_all_there(server):
    piece = b"%x\r\n%b\r\n" % (100_000, b" " * 100_000)
    for content, head in [
        (b"", f"Content-Length: {10**15}"),
        (piece * 41, "Transfer-Encoding: chunked"),
    ]:
        with sending(server, content, head=f"{BEARER}\r\n{head}") as connection:
            assert connection.recv(100).startswith(b"HTTP/1.1 413")
    bomb = gzip.compress(bytes(50_000_000)) * 40  # Twice the cap on the server's memory
    response = server.post("/predictions/{}", content=bomb, headers={"content-encoding": "gzip"})
    assert response.status_code == 413


def test_headers_or_trailers_without_end_are_cut_off(server):
    endless = "X: " + "a" * 50_000_000
    for content, head in [("", endless), (f"0\r\n{endless}", "Transfer-Encoding: chunked")]:
        with pytest.raises(ConnectionError), sending(server, content.encode(), head=head):
            pass
    assert server.predict([1]) == [1]


def test_an_answer_that_is_not_read_stays_in_the_queue(server):
    with sending(server, b'["huge"]', head=f"{BEARER}\r\nContent-Length: 8") as connection:
        assert connection.recv(12) == b"HTTP/1.1 200"
        assert server.v1([1]).status_code == 429
    server.wait_for(lambda: server.metric("queue_bytes") == 0, "its room to be given back")


def test_grpc_reads_few_messages_at_once_and_slow_senders_hold_nobody_up(server):
    release, key = threading.Event(), [("x-api-key", KEY)]

    def late_message():
        release.wait()
        yield one_number(server).SerializeToString()

    with grpc.insecure_channel(server.grpc_address, [("grpc.enable_http_proxy", 0)]) as channel:
        method = channel.stream_unary("/inference.GRPCInferenceService/ModelInfer")
        slow = [method.future(late_message(), metadata=key) for _ in range(6)]
        try:
            wait_for(lambda: sum(call.done() for call in slow) == 2, "two to be refused", 20)
            stub = GRPCInferenceServiceStub(channel)
            assert stub.ModelInfer(one_number(server), metadata=key).outputs
        finally:
            release.set()
        assert sorted(call.code().name for call in slow) == ["OK"] * 4 + ["RESOURCE_EXHAUSTED"] * 2
        assert method.future(iter([b"\xff"]), metadata=key).code().name == "INVALID_ARGUMENT"


def test_a_compressed_form(server):
    headers = {"content-encoding": "gzip", "content-type": "application/x-www-form-urlencoded"}
    response = server.post("/predictions/{}", content=gzip.compress(b"data=a+b"), headers=headers)
    assert response.json() == "a b"


def test_a_body_that_stalls_is_given_up_at_the_deadline_and_grpc_deadlines_drop_work(server):
    request = infer_request(server, "INT64", [320], int64_contents=[0] * 320)
    request.parameters["pause"].string_param = "0.2"
    request.parameters["mark"].string_param = "hasty"
    with sending(server, b"[", head=f"{BEARER}\r\nContent-Length: 9") as connection:
        with stub_for(server) as stub, pytest.raises(grpc.RpcError):
            stub.ModelInfer(request, metadata=[("x-api-key", KEY)], timeout=1)
        assert connection.recv(100).startswith(b"HTTP/1.1 504")
    assert 0 < len(marks(server, "hasty")) < 10


def test_a_burst_that_fits_in_a_few_chunks_is_not_taken_for_overload(server):
    server.predict([0], pause=0.3)
    assert at_once(lambda n: server.predict([n], pause=0.3), range(48)) == [[n] for n in range(48)]


def test_a_flood_admitted_before_its_service_time_was_known_gets_429s_and_no_504s(server):
    server.predict([0] * 400)
    # Unequal parameters share no chunk, so this is 15 seconds of work for a timeout of 5.
    statuses = at_once(lambda n: server.v1([n], pause=0.25 + n / 1e6).status_code, range(60))
    assert set(statuses) == {200, 429}
