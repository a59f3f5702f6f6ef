import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from surehand import InvalidInput
from surehand.core.protocol.events import PIECE_EVENTS, EventEncoder, event, prefers_events


@pytest.mark.parametrize(
    ("accept", "expected"),
    [
        ("text/event-stream", True),
        (" Text/Event-Stream ; charset=utf-8", True),
        ("*/*, text/event-stream", True),
        ("text/event-stream, application/json", True),
        ("application/json;q=0.5,text/event-stream", True),
        ("application/json, text/event-stream", False),
        ("text/event-stream;q=0", False),
        ("text/event-stream;q=nan", False),
        ("text/event-streams", False),
        ("*/*", False),
        ("", False),
    ],
)
def test_the_accept_header(accept, expected):
    assert prefers_events(accept) is expected


@given(st.text(" ,;=q.01e-*/"), st.text(" ,;=q.01e-*/"))
def test_any_accept_header_is_read(before, after):
    assert prefers_events(f"text/event-stream,{before},{after}")
    assert not prefers_events(f"application/json,{before},text/event-stream{after}")


@given(st.text(st.sampled_from("\n\r\x0b\x0c\x1c\x85\u2028\u2029\ud800é") | st.characters()))
def test_a_piece_stays_on_one_line(text):
    line, blank = event({"piece": text}).decode().splitlines()
    assert not blank
    assert json.loads(line.removeprefix("data: ")) == json.loads(json.dumps({"piece": text}))


def test_a_failure_is_a_status_only_before_the_first_event():
    error = InvalidInput("no")
    with pytest.raises(InvalidInput):
        EventEncoder(PIECE_EVENTS, False).encode([(0, "a")], {1: error})
    as_event = b'data: {"index":1,"error":"no","code":"invalid_input"}\n\n'
    assert EventEncoder(PIECE_EVENTS, True).encode([], {1: error}) == as_event
    encoder = EventEncoder(PIECE_EVENTS, False)
    assert encoder.encode([(0, "a")], {}) == b'data: {"index":0,"piece":"a"}\n\n'
    assert encoder.encode([], {0: None, 1: error}) == as_event
