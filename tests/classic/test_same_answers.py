"""One store and one config.properties, on the real TorchServe and on surehand."""

import io
import re
import uuid
from contextlib import suppress
from urllib.parse import quote_from_bytes, quote_plus

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from prometheus_client.parser import text_string_to_metric_families

from classic import calls
from classic.answers import assert_same, send
from classic.calls import CALLS, DEADLY_ORDERS, ECHO, Call, as_json, get
from classic.stores import wait_for_workers
from support.servers import wait_for

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("name", CALLS)
def test_a_request_gets_the_same_answer(pair, name):
    assert_same(pair, CALLS[name])


@pytest.mark.parametrize("name", DEADLY_ORDERS)
def test_a_request_that_ends_the_worker_gets_the_same_answer(pair, name):
    assert assert_same(pair, as_json("/predictions/moody", DEADLY_ORDERS[name])) == 500
    for server in pair:
        wait_for_workers(server)
    assert assert_same(pair, as_json("/predictions/moody", {})) == 200


def test_the_handlers_request_id_is_new_and_comes_back_in_a_header(pair):
    call = get(ECHO, headers=(("X-Show", "id"), ("x-request-id", "mine")))
    for server in pair:
        first, second = send(server, call), send(server, call)
        assert str(uuid.UUID(first.body.decode())) == first.headers["x-request-id"]
        assert first.body != second.body


def test_a_tensor_is_sent_as_torch_saves_it(pair):
    """Not compared as bytes, since each file holds an id of its own."""
    import torch

    call = as_json("/predictions/scripted", [1, 2, 3], headers=(("X-Show", "tensor"),))
    for server in pair:
        answer = send(server, call)
        assert (answer.status, answer.headers["content-type"]) == (200, None)
        assert torch.load(io.BytesIO(answer.body)).tolist() == [14.25, -5.5]


def series_of(server, model):
    """Each series that has the model's label, and its value. A time differs, so it is left out."""
    text = re.sub(r"(?m)^#.*\n", "", server.http.get(server.metrics_url).text)
    return {
        (sample.name, *sorted(sample.labels.items())): sample.name.endswith("Time") or sample.value
        for family in text_string_to_metric_families(text)
        for sample in family.samples
        if sample.labels.get("ModelName") == model
    }


def test_custom_metrics_have_the_same_names_labels_and_values(pair):
    for language, words in [("en", 3), ("en", 4), ("de", 1)]:
        assert_same(pair, as_json("/predictions/metered", {"language": language, "words": words}))

    def settled(server):
        """Metrics travel apart from answers. This one is the last that the handler reports."""
        series = series_of(server, "metered")
        return sum(value for key, value in series.items() if key[0] == "Spread_count") == 3

    pair.torchserve.wait_for(lambda: settled(pair.torchserve), "its metrics")
    theirs = series_of(pair.torchserve, "metered")
    assert {"Loads", "Words", "InputSize", "PredictionTime"} <= {name for name, *_ in theirs}
    with suppress(AssertionError):
        wait_for(lambda: settled(pair.surehand), "its metrics", seconds=10)
    ours = series_of(pair.surehand, "metered")
    extras = {key for key in ours if key[0] in ("Undeclared", "Spread_created")}
    assert {key: value for key, value in ours.items() if key not in extras} == theirs
    # The deliberate differences: a metric needs no declaration, and a histogram says when it began.
    assert [ours[key] for key in extras if key[0] == "Undeclared"] == [3]
    assert not extras & set(theirs)


def test_base_handlers_own_metrics_are_there(pair):
    assert_same(pair, CALLS["eager: json"])
    for server in pair:
        wait_for(lambda: len(series_of(server, "eager")) > 1, "the metrics", 10)  # noqa: B023
    assert series_of(pair.surehand, "eager") == series_of(pair.torchserve, "eager")


def pieces(*each, most):
    return st.lists(st.sampled_from(each), max_size=most).map(b"".join)


_NAMES = st.text("abAé _.-", min_size=1, max_size=3).filter(lambda name: name == name.strip())
_VALUES = st.binary(max_size=12) | pieces(b"\r\n", b"\n", b"--", b"cu", b"[1]", b'"', b" ", most=5)
_FIELDS = st.builds(
    lambda name, value: f"{quote_plus(name)}={quote_from_bytes(value)}".encode(), _NAMES, _VALUES
)
_FORMS = st.lists(_FIELDS, max_size=4).map(b"&".join)
_CARELESS_FORMS = pieces(
    b"a", b"b", b"a=", b"=", b"&", b"+", b"%41", b"%", b";", b"\xc3\xa9", most=7
)
_TYPES = st.sampled_from([None, calls.JSON, "text/plain", "text/csv; charset=utf-8", "image/png"])
_PARTS = st.builds(calls.part, _NAMES, _VALUES, st.none() | _NAMES, _TYPES)


@settings(max_examples=150)
@given(_FORMS)
def test_any_form_arrives_the_same(pair, body):
    assert assert_same(pair, Call(ECHO, body, calls.FORM)) == 200


@settings(max_examples=150)
@given(_CARELESS_FORMS)
def test_any_text_sent_as_a_form_gets_the_same_answer(pair, body):
    """As from `curl -d`, which escapes nothing."""
    assert_same(pair, Call(ECHO, body, calls.FORM))


@settings(max_examples=150)
@given(st.lists(_PARTS, max_size=3))
def test_any_multipart_body_arrives_the_same(pair, parts):
    assert assert_same(pair, Call(ECHO, calls.parts(*parts), calls.MULTIPART)) == 200
