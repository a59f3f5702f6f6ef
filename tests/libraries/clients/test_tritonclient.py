"""Triton's client, over JSON, binary tensors and gRPC."""

import json

import ml_dtypes
import numpy as np
import pytest
import tritonclient.grpc
import tritonclient.http
from tritonclient.utils import InferenceServerException, np_to_triton_dtype, triton_to_np_dtype

MATRIX = np.array([[1, 0], [0, 1], [1, 1]])


class Caller:
    def __init__(self, server, transport):
        self.api = tritonclient.grpc if transport == "grpc" else tritonclient.http
        address = server.grpc_address if transport == "grpc" else server.url.removeprefix("http://")
        self.client, self.model = self.api.InferenceServerClient(address), server.name
        self.how = {} if transport == "grpc" else {"binary_data": transport == "binary"}

    def infer(self, arrays, wanted=None, model=None, **options):
        inputs = []
        for name, array in arrays.items():
            tensor = self.api.InferInput(name, list(array.shape), np_to_triton_dtype(array.dtype))
            inputs.append(tensor.set_data_from_numpy(array, **self.how))
        outputs = wanted and [self.api.InferRequestedOutput(name, **self.how) for name in wanted]
        return self.client.infer(model or self.model, inputs, outputs=outputs, **options)


@pytest.fixture(params=["json", "binary", "grpc"])
def caller(request, built_in):
    caller = Caller(built_in, request.param)
    yield caller
    caller.client.close()


def test_health_and_metadata(caller):
    client, as_dict = caller.client, {} if caller.how else {"as_json": True}
    assert client.is_server_live()
    assert client.is_server_ready()
    assert client.is_model_ready(caller.model)
    assert client.get_server_metadata(**as_dict)["name"]
    assert client.get_model_metadata(caller.model, **as_dict)["name"] == caller.model


@pytest.mark.parametrize("wanted", [None, ["predictions"]])
@pytest.mark.parametrize("dtype", ["?", "u1", "u2", "u4", "u8", "i1", "i2", "i4", "i8", "f4", "f8"])
def test_numbers(caller, dtype, wanted):
    result = caller.infer({"x": MATRIX.astype(dtype)}, wanted)
    np.testing.assert_array_equal(result.as_numpy("predictions"), MATRIX)


def test_text_several_inputs_and_a_chosen_output(caller):
    texts = np.array(["é", "", "a b"], object)
    result = caller.infer({"text": texts, "x": MATRIX}, ["text"])
    answers = [
        each.decode() if isinstance(each, bytes) else each for each in result.as_numpy("text")
    ]
    assert answers == texts.tolist()
    assert result.as_numpy("x") is None


@pytest.mark.parametrize("transport", ["binary", "grpc"])
def test_what_json_cannot_carry(built_in, transport):
    arrays = {"file": np.array([b"\xff\x00", b"\x80"], object), "half": np.array([0.5, 2], "f2")}
    caller = Caller(built_in, transport)
    result = caller.infer(arrays)
    caller.client.close()
    for name, array in arrays.items():
        assert result.as_numpy(name).tolist() == array.tolist()


def test_a_scalar_as_output_0_of_version_1(caller):
    assert caller.client.is_model_ready(caller.model, "1")
    as_dict = {} if caller.how else {"as_json": True}
    assert caller.client.get_model_metadata(caller.model, "1", **as_dict)["versions"] == ["1.0"]
    result = caller.infer({"x": np.array(7)}, ["output-0"], model_version="1")
    assert result.as_numpy("output-0").tolist() == [7]


@pytest.mark.parametrize("transport", ["binary", "grpc"])
def test_bf16(built_in, transport):
    caller = Caller(built_in, transport)
    result = caller.infer({"x": np.array([[1.5, -2]], ml_dtypes.bfloat16)})
    caller.client.close()
    assert result.as_numpy("predictions").tolist() == [[1.5, -2]]


def test_parameters_and_the_clients_own_options(caller):
    options = {"request_id": "7", "timeout": 10**7, "sequence_id": 3}
    result = caller.infer({"x": np.array([4])}, parameters={"times": 2}, **options)
    assert result.as_numpy("predictions").tolist() == [[4, 2]]
    response = result.get_response()
    assert (response["id"] if caller.how else response.id) == "7"


@pytest.mark.parametrize("options", [{"priority": 1}, {"parameters": {"times": 1.0}}])
def test_a_priority_and_a_float_parameter(caller, options):
    assert caller.infer({"x": np.array([4])}, **options).as_numpy("predictions").tolist() == [4]


@pytest.mark.parametrize("algorithm", ["gzip", "deflate"])
def test_compression(caller, algorithm):
    names = ["request_compression_algorithm", "response_compression_algorithm"]
    options = dict.fromkeys(names if caller.how else ["compression_algorithm"], algorithm)
    large = np.arange(60_000).reshape(3, -1)
    result = caller.infer({"x": large}, ["predictions"], **options)
    np.testing.assert_array_equal(result.as_numpy("predictions"), large)


@pytest.mark.parametrize(
    ("options", "statuses", "text"),
    [
        ({"parameters": {"refuse": True}}, ["400", "StatusCode.INVALID_ARGUMENT"], "not that"),
        ({"wanted": ["other"]}, ["400", "StatusCode.INVALID_ARGUMENT"], 'unknown output "other"'),
        ({"model": "other"}, ["404", "StatusCode.NOT_FOUND"], "other"),
    ],
)
def test_errors(caller, options, statuses, text):
    with pytest.raises(InferenceServerException) as refusal:
        caller.infer({"x": MATRIX}, **options)
    message = refusal.value.message()
    assert refusal.value.status() in statuses
    assert text in (message if caller.how else json.loads(message)["error"])


@pytest.mark.parametrize("transport", ["json", "binary"])
def test_over_http_on_torchserve(torchserve, transport):
    caller = Caller(torchserve, transport)
    assert caller.client.is_server_ready()
    result = caller.infer({"x": MATRIX}, ["predictions"], request_compression_algorithm="gzip")
    caller.client.close()
    np.testing.assert_array_equal(result.as_numpy("predictions"), MATRIX)


@pytest.mark.parametrize("transport", ["json", "binary", "grpc"])
@pytest.mark.parametrize(
    ("model", "element", "outputs"),
    [
        ("words", "a b", ["count", "words"]),
        ("sizes", "YQ==", ["predictions"]),
        ("orders", "tea", ["product", "total"]),
        ("trees", '{"value": 1}', ["predictions"]),
        ("onnx", None, ["predictions"]),
    ],
)
def test_a_request_that_follows_the_metadata(typed, transport, model, element, outputs):
    caller, key = Caller(typed, transport), {"headers": {"x-api-key": typed.key}}
    as_dict = {} if caller.how else {"as_json": True}
    metadata = caller.client.get_model_metadata(model, **key, **as_dict)
    arrays = {
        each["name"]: np.full(
            [2 if int(size) < 0 else int(size) for size in each["shape"]],
            element if each["datatype"] == "BYTES" else 1,
            triton_to_np_dtype(each["datatype"]),
        )
        for each in metadata["inputs"]
    }
    result = caller.infer(arrays, outputs or None, model, **key)
    caller.client.close()
    described = {each["name"]: each for each in metadata.get("outputs", [])}
    for name in outputs:
        array = result.as_numpy(name)
        assert array.dtype == triton_to_np_dtype(described[name]["datatype"])
        assert (len(array), array.ndim) == (2, len(described[name]["shape"]))
