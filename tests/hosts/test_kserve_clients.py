"""The REST and gRPC clients of KServe's Python library, against the built-in server."""

import asyncio

import grpc
import httpx
import numpy as np
import pytest
from kserve import InferenceGRPCClient, InferenceRESTClient, InferInput, InferRequest, RESTConfig

ARRAYS = {"text": np.array(["é", "a b"], object), "pixels": np.eye(2, dtype=np.float32)}


def request_for(model, binary, **parameters):
    inputs = []
    for (name, array), datatype in zip(ARRAYS.items(), ["BYTES", "FP32"]):
        inputs.append(InferInput(name, list(array.shape), datatype))
        inputs[-1].set_data_from_numpy(array, binary_data=binary)
    return InferRequest(model, inputs, request_id="7", parameters=parameters)


def check_echo(response):
    text, pixels = (output.as_numpy().tolist() for output in response.outputs)
    assert [each.decode() if isinstance(each, bytes) else each for each in text] == ["é", "a b"]
    assert (response.id, pixels) == ("7", [[1, 0], [0, 1]])


def with_rest_client(protocol, use):
    async def run():
        client = InferenceRESTClient(RESTConfig(protocol=protocol, retries=0))
        try:
            await use(client)
        finally:
            await client.close()

    asyncio.run(run())


def test_rest_v1(built_in):
    async def use(client):
        assert await client.is_server_live(built_in.url)
        assert await client.is_model_ready(built_in.url, built_in.name)
        answer = await client.infer(built_in.url, {"instances": ["é", [1]]}, built_in.name)
        assert answer == {"predictions": ["é", [1]]}
        assert await client.infer(built_in.url, {"inputs": ["é", [1]]}, built_in.name) == answer
        with pytest.raises(httpx.HTTPStatusError, match="not that") as refusal:
            await client.infer(built_in.url, {"instances": ["refuse"]}, built_in.name)
        assert refusal.value.response.status_code == 400

    with_rest_client("v1", use)


@pytest.mark.parametrize("binary", [False, True])
def test_rest_v2(built_in, binary):
    async def use(client):
        assert await client.is_server_live(built_in.url)
        assert await client.is_server_ready(built_in.url)
        assert await client.is_model_ready(built_in.url, built_in.name)
        request = request_for(built_in.name, binary, pause=0.001, binary_data_output=binary)
        check_echo(await client.infer(built_in.url, request, built_in.name))
        with pytest.raises(httpx.HTTPStatusError, match="unknown parameter"):
            await client.infer(
                built_in.url, request_for(built_in.name, binary, paws=1), built_in.name
            )

    with_rest_client("v2", use)


@pytest.mark.parametrize("binary", [False, True])
def test_grpc(built_in, binary):
    async def use():
        async with InferenceGRPCClient(built_in.grpc_address) as client:
            assert await client.is_server_live()
            assert await client.is_server_ready()
            assert await client.is_model_ready(built_in.name)
            check_echo(await client.infer(request_for(built_in.name, binary, pause="0.001")))
            with pytest.raises(grpc.RpcError) as refusal:
                await client.infer(request_for("other", binary))
            assert refusal.value.code() == grpc.StatusCode.NOT_FOUND

    asyncio.run(use())
