"""The parameters of a register call, read without a server."""

import json
from contextlib import suppress
from dataclasses import fields

import pytest
from hypothesis import given
from hypothesis import strategies as st

from support.strategies import json_values
from surehand.classic.replies import TorchServeError
from surehand.repository.registering import RegisterRequest
from surehand.server.management.parameters import parse_register_request

NAMES = st.sampled_from([field.name for field in fields(RegisterRequest)])


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_body_means_the_same_as_a_query(encoding):
    body = '{"url": "m.mar",\r\n"initial_workers": 2, "batch_size": "4", "synchronous": false}'
    query = {"url": "m.mar", "initial_workers": "+2", "batch_size": "4", "synchronous": "False"}
    expected = RegisterRequest("m.mar", batch_size=4, initial_workers=2, synchronous=False)
    assert parse_register_request({}, body.encode(encoding)) == expected
    assert parse_register_request(query, b"") == expected


@given(
    st.dictionaries(NAMES, st.text() | st.integers().map(str)),
    st.binary() | st.dictionaries(NAMES, json_values).map(lambda each: json.dumps(each).encode()),
)
def test_any_call_is_read_into_the_right_types_or_refused(query, body):
    with suppress(TorchServeError):
        request = parse_register_request(query, body)
        assert isinstance(request.url, (str, type(None)))
        assert isinstance(request.synchronous, bool)
        assert -(2**31) <= request.batch_size < 2**31
