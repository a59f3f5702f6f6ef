import json
from contextlib import suppress
from typing import TypedDict

import ml_dtypes
import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from numpy.typing import NDArray

from support.strategies import json_values
from surehand.core.errors import InvalidInput, TooLarge
from surehand.core.protocol import v2_rest
from surehand.core.protocol.v2 import ModelMetadata, Tensor, items_of, outputs_of
from surehand.core.schema.raw import STRUCT_CODES, to_python
from surehand.core.schema.signature import Interface, declared_outputs
from surehand.core.schema.validators import validator_for
from surehand.core.settings import Settings

MODEL = ModelMetadata("m", Settings(max_items=50), Interface(frozenset({"priority"})))


def tensor(data, shape=None, datatype="FP32", name="x"):
    return {"name": name, "shape": shape or [len(data)], "datatype": datatype, "data": data}


@given(st.sampled_from(sorted(STRUCT_CODES)), st.data())
def test_a_tensor_comes_back_as_it_went_in_as_json_or_binary(datatype, data):
    dtype = np.dtype("<" + STRUCT_CODES[datatype])
    array = data.draw(arrays.arrays(dtype, arrays.array_shapes(max_side=3)))
    read = validator_for(np.ndarray, {})
    for sent in (array.tobytes(), array.tolist(), array.ravel().tolist()):
        items = items_of([Tensor("x", datatype, array.shape, sent)], MODEL.settings)
        (output,) = outputs_of([read(item) for item in items], {})
        assert (output.datatype, tuple(output.shape)) == (datatype, array.shape)
        np.testing.assert_array_equal(np.frombuffer(output.binary(), dtype), array.ravel())


@given(st.lists(st.binary(max_size=6), max_size=5))
def test_binary_elements_come_back(elements):
    framed = Tensor("x", "BYTES", [len(elements)], elements).binary()
    for shape in ([len(elements)], [-1]):
        assert items_of([Tensor("x", "BYTES", shape, framed)], MODEL.settings) == elements


def test_an_open_shape_is_limited_and_checked():
    with pytest.raises(TooLarge, match="max_items is 50"):
        items_of([Tensor("x", "BYTES", [-1], bytes(4 * 1000))], MODEL.settings)
    with pytest.raises(InvalidInput, match="4-byte length"):
        items_of([Tensor("x", "BYTES", [-1], b"\5\0\0\0a")], MODEL.settings)


@given(st.lists(st.floats(-(2.0**127), 2.0**127, width=32), max_size=5))
@example([1 + 2**-8, 1 + 3 * 2**-8, float("inf"), float("nan"), -0.0])
def test_bf16_is_read_as_ml_dtypes_reads_it(values):
    array = np.array([values], np.float32).astype(ml_dtypes.bfloat16)
    for sent in (array.tobytes(), values):
        (item,) = items_of([Tensor("x", "BF16", array.shape, sent)], MODEL.settings)
        assert validator_for(np.ndarray, {})(item).tobytes() == array.astype("<f4").tobytes()


@pytest.mark.parametrize(
    ("answer", "wanted", "is_given"),
    [
        (1, ["output-0"], True),
        (1, ["OUTPUT__0", "predictions"], True),
        ({"label": 1}, ["output_0"], True),
        (1, ["output-1"], False),
        (1, ["predict_proba"], False),
        ({"label": 1, "score": 1}, ["output-0"], False),
    ],
)
def test_a_name_that_means_the_first_output_gets_the_only_one(answer, wanted, is_given):
    outputs = [{"name": name} for name in wanted]
    call = v2_rest.decode({"inputs": [tensor([1])], "outputs": outputs}, MODEL)
    if is_given:
        given = json.loads(call.reply([answer]).body)["outputs"]
        assert given == [tensor([1], [1], "INT64", name) for name in wanted]
    else:
        with pytest.raises(InvalidInput, match="unknown output"):
            call.reply([answer])


@pytest.mark.parametrize("datatype", ["UINT8", "INT64", "FP32"])
def test_a_long_tensor_is_read_and_written_whole(datatype):
    values = [float(n % 251) for n in range(70_001)]
    call = v2_rest.decode({"inputs": [tensor(values, [1, 70_001], datatype)]}, MODEL)
    response = call.reply([validator_for(np.ndarray, {})(call.items[0])])
    assert json.loads(response.body)["outputs"] == [
        tensor(values, [1, 70_001], datatype, "predictions")
    ]


def test_whole_numbers_may_have_a_point():
    call = v2_rest.decode({"inputs": [tensor([1.0, 2], [2.0], "INT8")]}, MODEL)
    assert to_python(call.items) == [1, 2]


def test_several_inputs_make_a_dict_of_rows():
    inputs = [tensor([1, 2, 3, 4], [2, 2], "INT8"), tensor(["a", "b"], datatype="bytes", name="y")]
    items = v2_rest.decode({"inputs": inputs}, MODEL).items
    assert to_python(items) == [{"x": [1, 2], "y": "a"}, {"x": [3, 4], "y": "b"}]


def test_parameters_that_clients_add_are_dropped_unless_the_handler_takes_them():
    parameters = {"binary_data_output": False, "content_type": "str", "priority": 1, "k": 2}
    call = v2_rest.decode({"inputs": [tensor([1])], "parameters": parameters}, MODEL)
    assert call.parameters == {"priority": 1, "k": 2}


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ([], "is empty"),
        ([{"name": "x"}], 'needs "data" as a list'),
        ([tensor([1], [2])], "needs 2 values, and data has 1"),
        ([tensor([1], [-1])], "whole numbers of 0 or more"),
        ([tensor([[1], [2, 3, 4]], [2, 2])], "differ in length"),
        ([tensor([300], datatype="UINT8")], "not UINT8"),
        ([tensor([3.4e38], datatype="BF16")], "not BF16"),
        ([{**tensor([1, 2]), "shape": []}], "needs 1 values, and data has 2"),
        ([tensor(["no"], datatype="BOOL")], "not BOOL"),
        ([tensor([1], datatype="FLOAT")], 'unknown datatype "FLOAT"'),
        ([tensor([1]), tensor([1])], "used twice"),
        ([tensor([1]), tensor([1, 2], name="y")], "one row for each item"),
    ],
)
def test_a_malformed_tensor_is_told_why(inputs, message):
    with pytest.raises(InvalidInput, match=message):
        v2_rest.decode({"inputs": inputs}, MODEL)


@pytest.mark.parametrize(
    "shape", [[10**12], [10**12, 0], [1, 10**12, 0], [1, 0, 2**62], [1, 0, 2**31, 2**31]]
)
def test_a_shape_that_no_data_backs_is_refused_before_anything_is_built(shape):
    with pytest.raises(TooLarge):
        v2_rest.decode({"inputs": [tensor([], shape)]}, MODEL)


inputs = st.fixed_dictionaries(
    {
        "name": st.just("x") | json_values,
        "shape": st.lists(st.integers(-1, 3), max_size=3) | json_values,
        "datatype": st.sampled_from([*STRUCT_CODES, "BF16", "BYTES"]),
    },
    optional={
        "data": st.lists(json_values, max_size=3),
        "parameters": st.fixed_dictionaries({"binary_data_size": st.integers(-1, 9)}) | json_values,
    },
)


def test_any_v2_request_is_answered_or_refused():
    responses = []

    @given(st.lists(inputs, max_size=2), json_values, st.binary(max_size=8))
    @example([tensor([1])], None, b"")
    def send(inputs, outputs, tail):
        head = json.dumps({"inputs": inputs, "outputs": outputs or None}).encode()
        with suppress(InvalidInput, TooLarge):
            call = v2_rest.decode_binary(head + tail, str(len(head)), MODEL)
            responses.append(call.reply(to_python(call.items)))

    send()
    assert {response.status for response in responses} == {200}


class Scored(TypedDict):
    label: str
    score: float


AS_JSON = {"parameters": {"content_type": "application/json"}}


@pytest.mark.parametrize(
    ("annotation", "answers", "outputs"),
    [
        (object, [True], [tensor([True], [1], "BOOL", "predictions")]),
        (object, [[1, 2]], [tensor([1, 2], [1, 2], "INT64", "predictions")]),
        (object, [1, 0.5], [tensor([1, 0.5], [2], "FP64", "predictions")]),
        (object, [np.float32(1)], [tensor([1], [1], "FP32", "predictions")]),
        (float, [1], [tensor([1], [1], "FP64", "predictions")]),
        (int, [0.5], [tensor([0.5], [1], "FP64", "predictions")]),
        (NDArray[np.float32], [np.ones(2)], [tensor([1, 1], [1, 2], "FP32", "predictions")]),
        (dict[str, float], [{"a": 1}], [tensor([1], [1], "FP64", "a")]),
        (Scored, [], [tensor([], [0], "BYTES", "label"), tensor([], [0], "FP64", "score")]),
        (list[int], [[1], []], [tensor(["[1]", "[]"], [2], "BYTES", "predictions") | AS_JSON]),
        (object, [{"a": {"b": 1}}], [tensor(['{"b":1}'], [1], "BYTES", "a") | AS_JSON]),
        (object, [{"a": 1}, {}], [tensor(["1", "null"], [2], "BYTES", "a") | AS_JSON]),
        (bytes, [b"hi"], [tensor(['{"b64":"aGk="}'], [1], "BYTES", "predictions") | AS_JSON]),
    ],
)
def test_answers_as_outputs(annotation, answers, outputs):
    made = outputs_of(answers, declared_outputs(annotation, {}))
    assert [v2_rest.as_json(each) for each in made] == outputs


def test_answers_whose_keys_are_data_do_not_become_a_table_of_nulls():
    (output,) = outputs_of([{str(n): n} for n in range(2000)], {})
    assert output.values()[5] == '{"5":5}'


@given(st.lists(json_values, max_size=4))
def test_any_answers_make_outputs_with_a_row_for_each(answers):
    outputs = outputs_of(answers, {})
    assert outputs
    for output in outputs:
        assert output.shape[0] == len(answers)
        assert len(output.values()) == np.prod(output.shape)


def test_a_shape_cannot_imply_far_more_lists_than_it_has_values():
    with pytest.raises(TooLarge, match="sizes of 0 or 1"):
        items_of([Tensor("x", "UINT8", [1, 20_000, *[1] * 14], bytes(20_000))], MODEL.settings)
