"""`Request`, a handler's own `RequestError`, and `surehand.call` in a `Client`."""

import asyncio
import threading
from http import HTTPStatus
from typing import Optional

import numpy as np
import pytest
from PIL import Image

import surehand
from surehand import Client, Handler, InvalidInput, Request, RequestError
from surehand.core.engine.model_info import model_info_of
from surehand.testing import SetupError


class Tenants(Handler):
    examples = ["a"]

    def preprocess(self, text: str, request: Request):
        if "X-Tenant" not in request.headers:
            raise RequestError("no tenant", status=403)
        return text

    def predict(self, texts, requests: "Optional[list[Request]]" = None):
        return [[each.id, each.headers["x-TENANT"]] for each in requests]


def test_a_hook_gets_the_id_and_headers_and_a_caller_cannot_send_them_as_a_parameter(caplog):
    client = Client(Tenants)
    assert "The warm-up stopped early, because it has no headers" in caplog.text
    acme = client.with_headers({"X-Tenant": "acme", "X-Request-Id": "r1"})
    assert acme.predict(["a"]) == [["r1", "acme"]]
    [refusal] = client.predict_each(["a"])
    assert (refusal.status, refusal.code) == (403, "forbidden")
    with pytest.raises(RequestError, match='unknown parameter "request"'):
        acme.predict(["a"], request={"headers": {}})


def test_an_example_of_the_wrong_type_still_fails_the_load():
    with pytest.raises(SetupError, match="failed on its own examples"):
        Client(type("Wrong", (Tenants,), {"examples": [1]}))


def test_one_request_for_a_chunk_is_refused_with_the_cure():
    class One(Handler):
        def predict(self, items, request: Request): ...

    with pytest.raises(SetupError, match=r"annotate request as list\[Request\]"):
        Client(One)


class Unpaid(RequestError):
    status, code = HTTPStatus.PAYMENT_REQUIRED, "unpaid"

    def __init__(self, tenant, amount):
        super().__init__(f"{tenant} owes {amount}")


class OldStyle(InvalidInput):
    code = 17


@pytest.mark.parametrize(
    ("error", "status", "code", "text"),
    [
        (Unpaid("acme", 3), 402, "unpaid", "acme owes 3"),
        (RequestError("later", status=429), 429, "queue_full", "later"),
        (RequestError("odd", status=599), 599, "http_599", "odd"),
        (InvalidInput("long", status=422, code="too_long"), 422, "too_long", "long"),
        (OldStyle("as released"), 400, "invalid_input", "as released"),
        (RequestError("x", status=200), 500, "model_failed", "Use a number from 400 to 599"),
        (RequestError("x", status="403"), 500, "model_failed", "Use a number from 400 to 599"),
        (RequestError("x", code="a\nb"), 500, "model_failed", "Use up to 64 letters"),
    ],
)
def test_a_handlers_error_sets_the_status_and_code(error, status, code, text):
    class Refusing(Handler):
        def predict(self, items):
            raise error

    [got] = Client(Refusing).predict_each([1])
    assert (got.status, got.code) == (status, code)
    assert text in str(got)
    assert type(got).__module__.startswith("surehand."), "the front end could not unpickle it"


class Sizes(Handler):
    def predict(self, files: list[bytes], requests: list[Request], scale: int = 1):
        return [[np.int64(len(f) * scale), r.id, dict(r.headers)] for f, r in zip(files, requests)]


class Caller(Handler):
    examples = [{"model": "sizes", "items": [b"a"]}]

    async def preprocess(self, order: dict):
        return await surehand.call(order["model"], order["items"], **order.get("parameters", {}))

    def predict(self, items):
        return items


@pytest.fixture(scope="module")
def caller():
    return Client(Caller, models={"sizes": Client(Sizes)})


def test_a_call_carries_the_parameters_the_id_and_the_headers(caller):
    order = {"model": "sizes", "items": [b"ab"], "parameters": {"scale": 2}}
    headers = {"x-request-id": "r1"}
    assert caller.with_headers(headers).predict([order]) == [[[4, "r1", headers]]]


def test_a_file_from_one_model_can_go_straight_to_the_next(caller):
    [[[size, *_]]] = caller.predict(
        [{"model": "sizes", "items": [{"b64": "YWI=", "content_type": "text/plain"}]}]
    )
    assert size == 2


def test_an_image_is_sent_as_its_file(caller):
    [[[size, *_]]] = caller.predict([{"model": "sizes", "items": [Image.new("L", (2, 2))]}])
    assert size > 8


@pytest.mark.parametrize(
    ("model", "items", "status", "text"),
    [
        ("size", [b"a"], 500, 'no such model. Did you mean "sizes"?'),
        ("sizes", [b"a", 1], 400, 'instances[0]: calling "sizes": items[1]: expected an upload'),
        ("sizes", "text", 500, "a list of items"),
        ("sizes", [object()], 500, "cannot send a value of type object"),
    ],
)
def test_a_call_that_fails_names_the_cause(caller, model, items, status, text):
    [error] = caller.predict_each([{"model": model, "items": items}])
    assert error.status == status
    assert text in str(error)


def test_a_call_needs_a_request():
    with pytest.raises(RequestError, match="only in an async preprocess or postprocess"):
        asyncio.run(surehand.call("sizes", []))


def test_the_callers_deadline_cancels_the_other_models_work():
    cancelled = threading.Event()

    class Stuck(Handler):
        async def preprocess(self, item):
            try:
                await asyncio.Event().wait()
            finally:
                cancelled.set()

        def predict(self, items): ...

    client = Client(Caller, models={"stuck": Client(Stuck)}, timeout=0.5)
    with pytest.raises(RequestError) as raised:
        client.predict([{"model": "stuck", "items": [1]}])
    assert raised.value.status == 504
    assert cancelled.wait(30)


def test_an_exceptions_own_path_stays_out_of_the_message():
    class Importing(Handler):
        def predict(self, items):
            raise ImportError("no", path="/private/place")

    [error] = Client(Importing).predict_each([1])
    assert str(error).startswith("instances[0]: Importing.predict raised")


def test_a_warm_up_that_stops_early_logs_no_error_and_counts_no_example(caplog):
    client = Client(Caller)
    assert [each.levelname for each in caplog.records if each.levelno > 20] == ["WARNING"]
    assert model_info_of(client._engine).examples == 0


def test_an_example_that_lacks_a_header_is_told_the_cure():
    class Strict(Tenants):
        def preprocess(self, text: str, request: Request):
            return request.headers["x-tenant"]

    with pytest.raises(SetupError, match=r"KeyError.* when request\.id is empty"):
        Client(Strict)


def test_a_client_says_that_it_takes_no_url():
    with pytest.raises(SetupError, match="takes a subclass of Handler"):
        Client("http://127.0.0.1:8080")
