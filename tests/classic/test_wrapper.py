"""With `service_envelope=auto`, callers get what the wrapper of KServe's runtime gave them."""

import asyncio
import json
import re
from pathlib import Path

import aiohttp
import kserve
import numpy as np
import pytest

from classic.answers import send
from classic.calls import as_json
from classic.stores import HANDLERS, archive, on_surehand, wait_for_workers
from classic.wrapper_calls import CALLS, PREDICT, PROPERTIES, observe
from support.projects import write_tree

pytestmark = pytest.mark.slow

# The wrapper's errors end with TorchServe's address, or link to pydantic's manual.
_ADDRESSES = re.compile(r""" for url 'http://HOST[^']*'|, "url": "[^"]*\"""")
_LINES = Path(__file__).with_name("wrapper_answers.jsonl").read_text().splitlines()
RECORDED = {name: seen for name, *seen in (json.loads(_ADDRESSES.sub("", each)) for each in _LINES)}

# The deliberate differences, which docs/guides/from-kserve-runtime.md lists.
OTHER_WORDS = {
    "v1: broken JSON": "Unrecognized request format: not valid JSON",
    "v1: explanation of broken JSON": "Unrecognized request format: not valid JSON",
    "v1: no body": "Unrecognized request format: the body is empty",
    "v1: NaN": "Unrecognized request format: JSON has no NaN",
    "v1: Latin-1": "Unrecognized request format: expected text",
    "v1: explanation that fails": "'Prediction failed'}, '503 Service Unavailable'",
    "v2: broken JSON": "not valid JSON",
    "v2: no body": "the body is empty",
    "v2: server": "binary_tensor_data",
    **{
        f"{protocol}: {order}": words
        for protocol in ("v1", "v2")
        for order, words in {
            "status 204": "JSONDecodeError : the handler's answer is not JSON",
            "nan": "JSONDecodeError : the handler's answer is not JSON: it has NaN",
            "status 302": "HTTPStatusError : , '302 Found'",
            "status 404": "HTTPStatusError : , '404 Not Found'",
        }.items()
    },
}
ANSWERED_LIKE = {
    "v1: a byte order mark": "v1: no content type",
    "v1: a charset": "v1: no content type",
    "v1: curl's content type": "v1: no content type",
    "v1: plain text": "v1: no content type",
    "v1: PUT": "v1: no content type",
    "v2: a parameter that is a list": "v2: no content type",
    "v2: curl's content type": "v2: no content type",
    "v2: a binary event": "v2: no content type",
    "v2: explanation": "v2: no content type",
}
MORE_FIELDS = {"v1: models", "grpc-v2: metadata"}
OTHER_ANSWERS = {
    "v1: unknown route": (404, "ResourceNotFoundException"),
    "v1: unknown verb": (404, "ResourceNotFoundException"),
    "v1: a binary event of broken JSON": (400, "Unrecognized request format"),
    "v1: huge": (200, str(2**70)),
    "v2: huge": (200, str(2**70)),
    "v2: an id that is a number": (200, '"id": "1"'),
    "v2: a version's metadata": (200, '"versions": ["1.0"]'),
    "v2: a version": (404, "ResourceNotFoundException"),
    "v2: Latin-1": (422, "not valid utf-8"),
    "grpc-v2: raw contents": ("OK", "BwAAAAAAAAA="),
    "grpc-v2: the wrong shape": ("INTERNAL", "model_failed"),
    "grpc-v2: unknown model": ("NOT_FOUND", "not_found"),
    "grpc-v2: unknown model's readiness": ("NOT_FOUND", "not_found"),
}
DIFFERENT = {*OTHER_WORDS, *ANSWERED_LIKE, *MORE_FIELDS, *OTHER_ANSWERS}


@pytest.fixture(scope="module")
def started(tmp_path_factory):
    folder = write_tree(tmp_path_factory.mktemp("pod"), {"config/config.properties": PROPERTIES})
    archive(folder / "model-store", "inner", HANDLERS / "wrapped.py")
    with on_surehand(folder, TS_SERVICE_ENVELOPE="auto") as server:
        yield server


@pytest.fixture
def server(started):
    wait_for_workers(started)  # The last test may have killed the worker.
    return started


@pytest.mark.parametrize("name", [name for name in CALLS if name not in DIFFERENT])
def test_a_call_gets_the_wrappers_answer(server, name):
    assert observe(server, CALLS[name]) == RECORDED[name]


@pytest.mark.parametrize("name", OTHER_WORDS)
def test_only_the_words_differ(server, name):
    status, headers, body = observe(server, CALLS[name])
    assert [status, headers, list(body)] == [*RECORDED[name][:2], list(RECORDED[name][2])]
    assert OTHER_WORDS[name] in json.dumps(body)


@pytest.mark.parametrize("name", ANSWERED_LIKE)
def test_a_sound_request_that_the_wrapper_refused_is_answered(server, name):
    assert RECORDED[name][0] >= 400
    assert observe(server, CALLS[name]) == RECORDED[ANSWERED_LIKE[name]]


@pytest.mark.parametrize("name", sorted(MORE_FIELDS))
def test_a_description_only_gains_fields(server, name):
    status, headers, body = observe(server, CALLS[name])
    assert [status, headers, {key: body[key] for key in RECORDED[name][2]}] == RECORDED[name]


@pytest.mark.parametrize("name", OTHER_ANSWERS)
def test_a_deliberate_difference(server, name):
    status, _, body = observe(server, CALLS[name])
    assert status == OTHER_ANSWERS[name][0]
    assert OTHER_ANSWERS[name][1] in json.dumps(body)


def test_torchserves_own_routes_keep_its_answers(server):
    answers = [
        send(server, as_json(f"/predictions/{name}", {"instances": ["raise"]}))
        for name in ("wrapped", "other")
    ]
    assert [(each.status, json.loads(each.body)["message"]) for each in answers] == [
        (503, "Prediction failed"),
        (404, "Model not found: other"),
    ]


def test_aiohttp_reads_answers_and_errors_as_json(server):
    async def post(instance):
        async with aiohttp.ClientSession(server.url) as session:
            response = await session.post(PREDICT, json={"instances": [instance]})
            return await response.json()

    assert asyncio.run(post(1)) == {"predictions": [1]}
    assert asyncio.run(post("raise")) == RECORDED["v1: raise"][2]


def test_kserves_clients_get_their_answers(server):
    tensor = kserve.InferInput("x", [2], "FP32")
    tensor.set_data_from_numpy(np.array([1, 2.5], np.float32), binary_data=False)
    request = kserve.InferRequest("wrapped", [tensor], request_id="mine")

    async def call():
        v1, v2 = (kserve.InferenceRESTClient(kserve.RESTConfig(protocol=p)) for p in ("v1", "v2"))
        for client in (v1, v2):
            assert await client.is_server_live(server.url)
            assert await client.is_model_ready(server.url, "wrapped")
        body = {"instances": [1]}
        assert await v1.infer(server.url, body, "wrapped") == {"predictions": [1]}
        assert await v1.explain(server.url, "wrapped", body) == {"explanations": [1]}
        with pytest.raises(Exception, match=r"not for me.*500 Internal Server Error"):
            await v1.infer(server.url, {"instances": ["refuse 400"]}, "wrapped")
        options = [("grpc.enable_http_proxy", 0)]
        async with kserve.InferenceGRPCClient(server.grpc_address, channel_args=options) as rpc:
            answers = [await v2.infer(server.url, request, "wrapped"), await rpc.infer(request)]
        await asyncio.gather(v1.close(), v2.close())
        return answers

    for answer in asyncio.run(call()):
        assert (answer.id, answer.outputs[0].as_numpy().tolist()) == ("mine", [1, 2.5])
