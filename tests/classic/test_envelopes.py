"""Each `service_envelope`, on the real TorchServe and on surehand."""

import base64
import json
import shutil

import grpc
import pytest
from kserve.protocol.grpc import grpc_predict_v2_pb2 as pb
from kserve.protocol.grpc.grpc_predict_v2_pb2_grpc import GRPCInferenceServiceStub

from classic.answers import assert_same, send
from classic.calls import ENVELOPE_CALLS, NUMBERS, V1, V2, as_json
from classic.stores import HANDLERS, ONE_WORKER, archive, on_both
from support.servers import at_once

pytestmark = pytest.mark.slow

CALLERS = 16


@pytest.fixture(scope="module")
def store(tmp_path_factory, network):
    store = tmp_path_factory.mktemp("enveloped")
    config = {**ONE_WORKER, "batchSize": 4, "maxBatchDelay": 1}
    archive(store, "enveloped", HANDLERS / "enveloped.py", config=config)
    config = {**config, "maxBatchDelay": 2000}
    archive(store, "patient", HANDLERS / "enveloped.py", config=config)
    archive(store, "base", "base_handler", "--serialized-file", network / "scripted.pt", torch=True)
    return store


@pytest.fixture(scope="module", params=["body", "json", "kserve", "kservev2"])
def envelope(request):
    return request.param


@pytest.fixture(scope="module")
def enveloped(envelope, store, tmp_path_factory):
    folder = tmp_path_factory.mktemp(envelope)
    shutil.copytree(store, folder / "model-store")
    # base_handler imports torch, and this is the envelope that it is most used with.
    models = "base.mar," * (envelope == "kserve") + "patient.mar,enveloped.mar"
    properties = f"load_models={models}\ndefault_workers_per_model=1\nservice_envelope={envelope}\n"
    with on_both(folder, properties, last="enveloped") as servers:
        yield servers


@pytest.mark.parametrize("name", ENVELOPE_CALLS)
def test_a_request_gets_the_same_answer(enveloped, name):
    assert_same(enveloped, ENVELOPE_CALLS[name])


def test_callers_at_once_get_the_answers_that_they_would_get_alone(enveloped, envelope):
    """A deliberate difference: TorchServe's two KServe envelopes fail a whole shared batch."""

    def call(number, model):
        if envelope == "kservev2":
            tensor = {**NUMBERS, "name": f"x{number}", "data": [number] * 4}
            return as_json(V2.replace("enveloped", model), {"id": str(number), "inputs": [tensor]})
        return as_json(V1.replace("enveloped", model), {"instances": [number] * (1 + number % 3)})

    def crowd(server):
        return at_once(lambda number: send(server, call(number, "patient")), range(CALLERS))

    alone = [send(enveloped.torchserve, call(number, "enveloped")) for number in range(CALLERS)]
    assert len({answer.body for answer in alone}) == CALLERS
    expected = [(200, answer.body.replace(b"enveloped", b"patient")) for answer in alone]
    assert [(answer.status, answer.body) for answer in crowd(enveloped.surehand)] == expected
    statuses = {answer.status for answer in crowd(enveloped.torchserve)}
    assert 503 in statuses if envelope.startswith("kserve") else statuses == {200}


def test_grpc_gives_what_torchserve_gives_on_the_v2_route(enveloped, envelope):
    """Only `kservev2` makes an answer that gRPC can carry."""
    request = pb.ModelInferRequest(model_name="enveloped", id="mine")
    # As KServe's own example sends an image. Its TorchServe runtime passes that on as base64.
    image = {"name": "image", "shape": [-1], "datatype": "BYTES", "data": ["iVBOR/8="]}
    for tensor, contents in [
        (NUMBERS, {"fp32_contents": NUMBERS["data"]}),
        (image, {"bytes_contents": [base64.b64decode(image["data"][0])]}),
    ]:
        described = {key: tensor[key] for key in ("name", "shape", "datatype")}
        request.inputs.add(**described, contents=contents)
    address = enveloped.surehand.grpc_address
    with grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0)]) as channel:
        infer = GRPCInferenceServiceStub(channel).ModelInfer
        if envelope != "kservev2":
            with pytest.raises(grpc.RpcError) as refusal:
                infer(request)
            assert refusal.value.code() in (grpc.StatusCode.INTERNAL, grpc.StatusCode.UNAVAILABLE)
            return
        response = infer(request)
    call = as_json(V2, {"id": "mine", "inputs": [NUMBERS, image]})
    theirs = json.loads(send(enveloped.torchserve, call).body)
    assert (response.id, response.model_name) == (theirs["id"], theirs["model_name"])
    assert theirs["outputs"] == [
        {
            "name": output.name,
            "datatype": output.datatype,
            "shape": list(output.shape),
            "data": [
                *output.contents.fp64_contents,
                *map(bytes.decode, output.contents.bytes_contents),
            ],
        }
        for output in response.outputs
    ]
