"""The handler that calls a SageMaker script. tests/libraries/sagemaker compares it with AWS's."""

import os
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st
from ts.context import Context, RequestProcessor

from support.projects import write_tree
from surehand.classic.sagemaker import formats
from surehand.classic.sagemaker.service import SageMakerService
from surehand.core.errors import SetupError

MODEL_FN = "def model_fn(model_dir): ...\n"
SCRIPT = f"""{MODEL_FN}
def transform_fn(model, body, content_type, accept, context):
    if body == "memory":
        raise MemoryError
    context.set_response_header(0, "x-id", context.get_request_id())
    return str(1 / int(body))
"""


@pytest.fixture
def load(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", sys.path.copy())
    monkeypatch.setenv("PYTHONPATH", os.environ.get("PYTHONPATH", ""))

    def load(files):
        context = Context("model", str(write_tree(tmp_path, files)), None, 1, None, "")
        (service := SageMakerService()).initialize(context)
        return service, context

    yield load
    for name in [each for each in sys.modules if each.startswith(("inference", "sagemaker_"))]:
        del sys.modules[name]


def send(service, context, bodies):
    """Each request accepts a type of its own."""
    context.request_ids = {index: f"id-{body}" for index, body in enumerate(bodies)}
    headers = ({"content-type": "text/csv", "ACCEPT": f"text/{body}"} for body in bodies)
    context.request_processor = list(map(RequestProcessor, headers))
    return service.handle([{"body": bytearray(body.encode())} for body in bodies], context)


def test_each_request_of_a_batch_has_its_own_headers_and_status(load):
    service, context = load({"code/inference.py": SCRIPT})
    assert send(service, context, ["2", "0", "4"]) == ["0.5", b"division by zero\n", "0.25"]
    assert [context.get_response_status(index)[0] for index in range(3)] == [200, 500, 200]
    assert context.get_response_headers(2) == {"x-id": "id-4", "content-type": "text/4"}


def test_running_out_of_memory_is_left_to_the_engine(load):
    with pytest.raises(MemoryError):
        send(*load({"code/inference.py": SCRIPT}), ["memory"])


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        (
            {"code/inference.py": f"{SCRIPT}def input_fn(a, b): ..."},
            "both transform_fn and input_fn",
        ),
        ({"code/inference.py": f"{MODEL_FN}def output_fn(a): ..."}, "output_fn.prediction, accept"),
        ({"code/serve.py": SCRIPT, "model.pt": ""}, "Set SAGEMAKER_PROGRAM"),
        ({"code/inference.py": "", "a.pt": "", "b.pth": ""}, "has 2 .pt or .pth files"),
        ({"code/inference.py": "", "model.pt": "x", "b.pth": ""}, "model.pt did not load as Torch"),
    ],
)
def test_a_model_that_cannot_work_does_not_load(load, files, cause):
    with pytest.raises(SetupError, match=cause):
        load(files)


@given(
    st.lists(st.lists(st.integers(-(2**40), 2**40), min_size=2, max_size=2), min_size=2),
    st.sampled_from(sorted(formats.ANSWER_TYPES)),
    st.sampled_from(["", "\ufeff"]),
    st.sampled_from(["\n", "\r\n"]),
)
def test_each_format_reads_what_it_wrote(rows, content_type, mark, line_end):
    body = formats.encode(rows, content_type)
    if isinstance(body, str):
        body = (mark + body.replace("\n", line_end)).encode()
    assert formats.decode(body, f"{content_type.upper()}; charset=utf-8").tolist() == rows
