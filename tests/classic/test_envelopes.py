"""Each `service_envelope`, on the real TorchServe and on surehand."""

import shutil

import pytest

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
