import base64
import json
import os
from unittest.mock import patch

from hypothesis import given
from hypothesis import strategies as st

from support.strategies import json_values
from surehand.adapters.torchserve.grpc import decode_predictions
from surehand.core.errors import RequestError
from surehand.core.protocol.messages import Part
from surehand.core.protocol.v2 import ModelMetadata
from surehand.core.schema.signature import Interface
from surehand.core.settings import Settings


def items_or_status(protocol, inputs):
    body = Part(json.dumps({"id": "", "inputs": inputs}).encode())
    model = ModelMetadata("m", Settings(), Interface())
    with patch.dict(os.environ, PROTOCOL_VERSION=protocol):
        try:
            return decode_predictions({"data": body}, model).items
        except RequestError as error:
            return error.status


@given(st.binary(max_size=8), st.integers(0, 3))
def test_an_element_beside_numbers_arrives_as_sent_or_the_request_fails(element, rows):
    encoded = base64.b64encode(element).decode()
    inputs = [
        {"name": "file", "shape": [rows], "datatype": "BYTES", "data": [encoded]},
        {"name": "size", "shape": [rows], "datatype": "INT8", "data": [1] * rows},
    ]
    outcome = items_or_status("grpc-v2", inputs)
    assert outcome[0]["file"] == element if rows == 1 else outcome == 400


@given(
    st.sampled_from(["v1", "grpc-v2"]),
    st.lists(st.integers(-1, 2) | json_values, max_size=2),
    st.sampled_from(["BYTES", "FP32", "nope"]),
    st.lists(st.sampled_from(["YQ==", "YQ", "é", ""]) | json_values, max_size=2) | json_values,
)
def test_any_tensor_in_the_wrappers_form_is_items_or_a_4xx(protocol, shape, datatype, data):
    tensor = {"name": "x", "shape": shape, "datatype": datatype, "data": data}
    outcome = items_or_status(protocol, [tensor])
    assert isinstance(outcome, list) or outcome in (400, 413)


def test_a_shape_that_would_hide_dropped_elements_is_refused():
    tensor = {"name": "x", "shape": [-1], "datatype": "BYTES", "data": ["YQ=="]}
    assert items_or_status("grpc-v2", [tensor]) == 400
    assert items_or_status("grpc-v2", [{**tensor, "shape": []}]) == [b"a"]
