"""The same models on AWS's handler in real TorchServe, and on the built-in server without it."""

import io
import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from importlib.resources import files
from pathlib import Path

import numpy as np
import pytest
import torch

from classic.answers import assert_same, send
from classic.calls import FORM, JSON, Call
from classic.stores import NO_JAVA, Pair, wait_for_workers
from support.projects import write_tree
from support.sagemaker import tarball
from support.servers import REPO, serve, stock_torchserve
from surehand.classic.sagemaker import toolkit

TOOLKIT = "sagemaker_pytorch_serving_container"
CSV, NPY = "text/csv", "application/x-npy"
STEPS = """
import json, os
from sagemaker_inference import content_types, decoder, encoder, utils
from sagemaker_inference.errors import GenericInferenceToolkitError

calls = []

def pre_model_fn(model_dir):
    calls.append("pre")

def model_fn(model_dir, context=None):
    calls.append(["model", type(model_dir).__name__, context.model_name, context.manifest])
    return open(os.path.join(model_dir, "data/factor.txt")).read()

def model_warmup_fn(model_dir, model):
    calls.append(["warm", model, os.path.samefile(model_dir, ".")])

def input_fn(body, content_type):
    if body == '"refuse"':
        raise GenericInferenceToolkitError(422, "not today")
    if body == '"fail"':
        raise KeyError("absent")
    return decoder.decode(body, content_type)

def predict_fn(data, model, context):
    context.set_response_header(0, "x-own", json.dumps(calls))
    return data * int(model)

def output_fn(prediction, accept):
    kind = utils.parse_accept(accept)[-1]
    kind = kind if kind in encoder.SUPPORTED_CONTENT_TYPES else content_types.JSON
    return encoder.encode(prediction, kind), kind
"""
TRANSFORM = """
def model_fn(model_dir):
    return None

def transform_fn(model, body, content_type, accept, context):
    custom = context.get_request_header(0, "X-Amzn-SageMaker-Custom-Attributes")
    seen = [type(body).__name__, repr(body), content_type, accept, custom]
    context.set_response_status(202 if custom == "later" else 200)
    answers = {"bytes": b"\\xff\\0", "text": "naïve", "pair": ("<p>", "text/html"), "set": {1}}
    return answers.get(custom, {"seen": seen})
"""
NAMES = ("defaults", "steps", "transform")


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sagemaker")
    write_tree(folder / "steps", {"code/inference.py": STEPS, "data/factor.txt": "3"})
    write_tree(folder / "transform", {"code/inference.py": TRANSFORM, "notes.txt": ""})
    (folder / "defaults").mkdir()
    torch.manual_seed(0)
    network = torch.nn.Sequential(torch.nn.Linear(3, 2), torch.nn.Dropout())
    torch.jit.script(network).save(folder / "defaults/network.pth")
    for name in NAMES:
        tarball(folder / name, folder / f"store/{name}.tar.gz")
    (folder / "empty").mkdir()
    properties = (files(TOOLKIT) / "etc/default-ts.properties").read_text() + (
        f"\ndefault_service_handler={TOOLKIT}.handler_service:handle\ndefault_workers_per_model=1"
        f"\nload_models={','.join(f'{name}={folder / name}' for name in NAMES)}"
    )
    variables = {"SAGEMAKER_PROGRAM": "inference.py", "SAGEMAKER_DEFAULT_INVOCATIONS_ACCEPT": CSV}
    # In that mode, the toolkit finds each model's own code.
    for_toolkit = {**variables, "SAGEMAKER_MULTI_MODEL": "true"}
    without_toolkit = (REPO / ".venv/bin/python", "-m", "surehand")
    servers = [
        stock_torchserve(folder / "empty", NAMES[-1], properties, env=for_toolkit),
        serve(folder / "store", command=without_toolkit, env={**NO_JAVA, **variables}),
    ]
    with ExitStack() as stack:
        with ThreadPoolExecutor() as pool:
            starts = [pool.submit(stack.enter_context, server) for server in servers]
        both = Pair(*(start.result() for start in starts))
        wait_for_workers(both.torchserve)
        yield both


def call(model, body, content_type=JSON, accept=None, custom=None):
    given = {"Accept": accept, "X-Amzn-SageMaker-Custom-Attributes": custom}
    headers = tuple((name, value) for name, value in given.items() if value)
    return Call(f"/models/{model}/invoke", body, content_type, headers=headers)


def npy(array):
    np.save(content := io.BytesIO(), array)
    return content.getvalue()


BODIES = {
    "rows": (b"[[1, 2, 3], [4, 5.5, 6]]", JSON),
    "one row": (b"[1, 2, 3]", JSON),
    "booleans": (b"[true, false, true]", JSON),
    "csv": (b"1,2,3\n4,5,6\n", CSV),
    "csv with crlf": (b"1.5,2.5,3.5\r\n4.5,5.5,6.5", CSV),
    "csv with a gap and a comment": (b"1,,3\n#N/A,5,6\n7,8,9", CSV),
    "npy": (npy(np.ones((2, 3), np.float32)), NPY),
    "npy in columns": (npy(np.arange(6, dtype=np.float32).reshape(3, 2).T), NPY),
}


@pytest.mark.parametrize("accept", [None, "*/*", JSON, CSV, NPY, f"text/html, {JSON}"])
@pytest.mark.parametrize("body", BODIES)
@pytest.mark.parametrize("model", ["defaults", "steps"])
def test_arrays_in_each_format(pair, model, body, accept):
    assert assert_same(pair, call(model, *BODIES[body], accept)) == 200


@pytest.mark.parametrize(
    "content_type",
    [JSON, CSV, None, "text/plain", "image/png", f"{JSON}; charset=utf-8", JSON.upper(), FORM],
)
@pytest.mark.parametrize("body", ['"é"'.encode(), b""])
def test_what_a_script_is_given(pair, body, content_type):
    assert assert_same(pair, call("transform", body, content_type, "image/*", "a=1")) == 200


@pytest.mark.parametrize(
    ("custom", "status"),
    [("bytes", 200), ("text", 200), ("pair", 200), ("later", 202), ("set", 503)],
)
def test_what_a_script_returns(pair, custom, status):
    assert assert_same(pair, call("transform", b"1", custom=custom)) == status


def test_invocations_with_headers_in_lower_case(pair):
    headers = (("content-type", JSON), ("accept", NPY))
    assert assert_same(pair, Call("/invocations?model_name=steps", b"[1]", headers=headers)) == 200


@pytest.mark.parametrize(
    ("sent", "status"),
    [
        (call("steps", b'"refuse"'), 422),
        (call("steps", b'"fail"'), 500),
        (call("steps", b"{"), 500),
        (call("transform", b"\xff"), 500),
        (call("defaults", b""), 500),
    ],
)
def test_an_error_is_the_toolkits_without_its_traceback(pair, sent, status):
    theirs, ours = (send(server, sent) for server in pair)
    assert (theirs.status, ours.status) == (status, status)
    message, _, traceback = theirs.body.partition(b"Traceback")
    assert traceback
    assert ours.body == message


@pytest.mark.parametrize(
    "sent",
    [
        call("defaults", b"[1, 2]"),
        call("defaults", b'{"inputs": [1, 2, 3]}'),
        call("defaults", b'["a", "b", "c"]'),
        call("defaults", b"[1, 2, null]"),
        call("defaults", b"a,b,c\n1,2,3", CSV),
        call("defaults", b"[1, 2, 3]", "text/plain"),
        call("defaults", b"[1, 2, 3]", None),
        call("defaults", b"[1, 2, 3]", accept="text/html"),
        call("defaults", npy(np.ones(3)), NPY),
        call("defaults", npy(np.ones(3, np.float32))[:-1], NPY),
    ],
)
def test_the_defaults_refuse_the_same_requests(pair, sent):
    assert [send(server, sent).status for server in pair] == [500, 500]


@pytest.mark.parametrize(
    ("body", "content_type"),
    [
        (b"[1, 2, 3]", "Application/JSON; charset=utf-8"),
        (b"\xef\xbb\xbf[1, 2, 3]", JSON),
        (b"\xef\xbb\xbf1,2,3\r\n", CSV),
        (b"1,2.0,3", CSV),
    ],
)
def test_the_defaults_take_some_bodies_that_the_toolkit_refuses(pair, body, content_type):
    theirs, ours = (send(server, call("defaults", body, content_type, JSON)) for server in pair)
    plain = send(pair.torchserve, call("defaults", b"[1, 2, 3]", accept=JSON))
    assert (theirs.status, ours.status) == (500, 200)
    assert json.loads(ours.body) == json.loads(plain.body)


def test_an_installed_toolkits_errors_keep_their_status():
    toolkit.provide_if_missing()
    from sagemaker_inference import errors

    assert errors.__file__
    assert toolkit.status_and_message(errors.GenericInferenceToolkitError(415, "no")) == (415, "no")


class _MakesAFile:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


@pytest.mark.parametrize("model", ["defaults", "steps"])
def test_only_the_toolkit_unpickles_a_body(pair, model, tmp_path):
    for side, server in pair._asdict().items():
        body = npy(np.array([_MakesAFile(tmp_path / side)]))
        assert send(server, call(model, body, NPY)).status == 500
    assert [path.name for path in tmp_path.iterdir()] == ["torchserve"]
