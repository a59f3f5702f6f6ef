"""Async hooks in Seldon's forked workers. tests/hosts/test_behaviour.py has the rest."""

import pytest
from google.protobuf import json_format

from support.projects import write_tree
from support.seldon import INSTALLED, message_class, over_grpc, seldon
from support.servers import at_once

LOOKUP = """
import asyncio

from surehand import Handler, RequestError, Response, call


class Lookup(Handler):
    async def load(self, model_dir, device):
        self.barrier = asyncio.Barrier(8)
        self.waiting = 0

    async def preprocess(self, word: str | float):
        if word == "meet":
            await self.barrier.wait()
        elif word == "call":
            await call("other", ["a"])
        elif word in ("stranger", 401):
            raise RequestError("who are you?", status=401, code="stranger")
        elif word == "wait":
            self.waiting += 1
            try:
                await asyncio.Event().wait()
            finally:
                self.waiting -= 1
        return self.waiting if word == "waiting" else word

    def predict(self, words):
        return [Response("a") if word == 200 else word for word in words]
"""
GLUE = 'from surehand import SeldonModel\n\nModel = SeldonModel("lookup.py", timeout=3600)\n'


@pytest.fixture(scope="module")
def rest(tmp_path_factory):
    folder = write_tree(tmp_path_factory.mktemp("lookup"), {"lookup.py": LOOKUP, "Model.py": GLUE})
    with seldon(folder, "Model", "--threads", 8, "--grpc-threads", 8, env=INSTALLED) as server:
        yield server


@pytest.fixture(scope="module")
def grpc(rest):
    with over_grpc(rest) as server:
        yield server


def test_the_lookups_of_several_requests_overlap(server):
    assert at_once(server.predict, [["meet"]] * 8) == [["meet"]] * 8


def test_a_lookup_is_cancelled_when_its_grpc_caller_leaves(grpc):
    call = grpc.call.future(json_format.ParseDict({"strData": "wait"}, message_class()()))
    grpc.wait_for(lambda: grpc.predict(["waiting"]) == [1], "the lookup to start")
    call.cancel()
    grpc.wait_for(lambda: grpc.predict(["waiting"]) == [0], "the lookup to end")


def test_an_error_has_its_usual_headers(rest):
    response = rest.send({"strData": "stranger"})
    assert (response.status_code, response.headers["www-authenticate"]) == (401, "Bearer")
    assert response.json()["status"]["reason"] == "stranger"


def test_a_tensor_with_a_failed_item_or_a_response_gets_an_ndarray(server):
    for value, answer in [
        (401, None),
        (200, {"b64": "YQ==", "content_type": "text/plain; charset=utf-8"}),
    ]:
        tensor = {"shape": [2], "values": [1, value]}
        response = server.send({"data": {"tensor": tensor}, "meta": {"tags": {"on_error": "item"}}})
        assert response.json()["data"]["ndarray"] == [1, answer]


def test_there_is_no_other_model_to_call(server):
    response = server.v1(["call"])
    assert response.status_code >= 500
    assert "no other model is served here" in response.json()["error"]
