"""The requests that KServe's own components send: its TorchServe wrapper and its graph router."""

import base64
import json

import pytest

from support.probes import grpc_predictions
from support.servers import stock_torchserve


def from_wrapper(server, datatype, shape, values):
    """Call as `to_ts_grpc` does, in kubernetes/kserve/kserve_wrapper of pytorch/serve 0.12."""
    data = [base64.b64encode(values[0]).decode()] if datatype == "BYTES" else values
    tensor = {"name": "x", "shape": shape, "datatype": datatype, "data": data}
    return grpc_predictions(server, json.dumps({"id": "", "inputs": [tensor]}).encode())


@pytest.fixture(scope="module")
def pod(archive):
    """TorchServe with the variables that KServe's controller sets for `grpc-v2`."""
    properties = (archive.parents[1] / "config/config.properties").read_text()
    variables = {"PROTOCOL_VERSION": "grpc-v2", "TS_SERVICE_ENVELOPE": "kservev2"}
    with stock_torchserve(archive.parent, "model", properties, env=variables) as server:
        yield server


@pytest.mark.slow
@pytest.mark.parametrize(
    ("datatype", "shape", "values", "answers"),
    [
        ("BYTES", [1], ["a café".encode()], ["a café"]),
        ("BYTES", [1], [b"YWJj"], ["YWJj"]),
        ("BYTES", [1, 1], [b"good"], ["good"]),
        ("BYTES", [1], [b"\xff"], ['{"b64":"/w=="}']),
        ("BYTES", [], [b"good"], ["good"]),
        ("INT32", [2], [1, -2], [1, -2]),
    ],
)
def test_the_wrapper_gets_answers_to_what_its_caller_sent(pod, datatype, shape, values, answers):
    assert from_wrapper(pod, datatype, shape, values)["outputs"][0]["data"] == answers


@pytest.mark.slow
@pytest.mark.parametrize(
    ("datatype", "values", "cause"),
    [("BYTES", [b"a", b"b"], "only the first"), ("FP32", [], "raw_input_contents")],
)
def test_values_that_the_wrapper_dropped_are_an_error(pod, datatype, values, cause):
    assert cause in from_wrapper(pod, datatype, [2], values)["error"]
    pod.wait_for(lambda: cause in pod.log, "the cause, which the wrapper does not pass on")


def test_outside_a_pod_text_that_may_be_the_wrappers_is_refused(torchserve):
    assert "PROTOCOL_VERSION" in from_wrapper(torchserve, "BYTES", [1], [b"good"])["error"]


@pytest.mark.parametrize(
    ("text", "more"), [("a café", {}), ("good", {}), ("Mice", {}), ("YWJj", {"parameters": {}})]
)
def test_a_direct_callers_text_is_not_decoded(torchserve, text, more):
    tensor = {"name": "x", "shape": [1], "datatype": "BYTES", "data": [text]}
    body = json.dumps({"id": "", "inputs": [tensor], **more}).encode()
    assert grpc_predictions(torchserve, body)["outputs"][0]["data"] == [text]


def test_a_graph_step_may_send_a_v2_body_to_the_v1_route(server):
    tensor = {"name": "predictions", "shape": [2], "datatype": "BYTES", "data": ["a", "b"]}
    response = server.post("/v1/models/{}:predict", json={"id": "1", "inputs": [tensor]})
    assert response.json() == {"model_name": server.name, "id": "1", "outputs": [tensor]}
    both = server.post("/v1/models/{}:predict", json={"inputs": [tensor], "instances": [1]})
    assert both.json() == {"predictions": [1]}
