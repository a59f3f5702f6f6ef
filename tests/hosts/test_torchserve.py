"""What only TorchServe has: its gRPC services, its own routes, and how it handles failed loads."""

import json
import math

import pytest

from support.probes import PROBE, grpc_call, grpc_predictions, infer_request, loads_in
from support.servers import at_once, describe, pack, plain_archive, stock_torchserve

MODEL_INFER = "/org.pytorch.serve.grpc.openinference.GRPCInferenceService/ModelInfer"


def test_the_packed_config_runs_one_batching_worker(torchserve):
    model = describe(torchserve)
    assert (len(model["workers"]), model["batchSize"]) == (1, 64)
    assert model["responseTimeout"] > 600 + 120


def test_grpc_predictions(torchserve):
    assert grpc_predictions(torchserve, b'{"instances": [1]}') == {"predictions": [1]}
    assert grpc_predictions(torchserve, b"\xff") == {"b64": "/w=="}
    assert grpc_predictions(torchserve, b'["refuse"]')["code"] == "invalid_input"
    v2 = b'{"inputs":[{"name":"x","shape":[1],"datatype":"INT8","data":[3]}]}'
    assert grpc_predictions(torchserve, v2)["outputs"][0]["data"] == [3]


def test_grpc_model_infer_as_far_as_the_front_end_allows(torchserve):
    def infer(*tensor, raw=(), **contents):
        request = infer_request(torchserve, *tensor, **contents)
        request.raw_input_contents.extend(raw)
        return grpc_call(torchserve, MODEL_INFER, request).outputs[0]

    def error_of(output):
        assert output.name == "error"
        return json.loads(output.contents.bytes_contents[0])

    pid = describe(torchserve)["workers"][0]["pid"]
    assert infer("FP32", [1, 2], fp32_contents=[1, 2]).contents.fp64_contents == [1, 2]
    assert infer("UINT32", [1], uint_contents=[2**32 - 1]).contents.int64_contents == [2**32 - 1]
    assert infer("BYTES", [1], bytes_contents=["é".encode()]).contents.bytes_contents == [
        '"é"'.encode()
    ]
    assert math.isnan(infer("BYTES", [1], bytes_contents=[b"nan"]).contents.fp64_contents[0])
    assert error_of(infer("BYTES", [1], bytes_contents=[b"raise"]))["code"] == "model_failed"
    assert error_of(infer("BYTES", [1], bytes_contents=[b"huge"]))["code"] == "too_large"
    assert "raw_input_contents" in error_of(infer("INT8", [1], raw=[b"\x01"]))["error"]
    assert describe(torchserve)["workers"][0]["pid"] == pid


@pytest.mark.parametrize("content", ['{"instances": ["a"]}', '{"instances": ["a=b"]}', "hello"])
def test_a_body_that_the_front_end_lost_names_the_header_to_send(torchserve, content):
    headers = {"content-type": "application/x-www-form-urlencoded"}
    response = torchserve.post("/predictions/{}", content=content, headers=headers)
    assert response.status_code == 400
    assert "Content-Type: application/json" in response.json()["error"]


def test_the_other_routes(torchserve):
    assert torchserve.post("/predictions/{}/1.0", json=[1]).json() == [1]
    assert torchserve.post("/invocations?model_name={}", json=[1]).json() == [1]
    assert torchserve.post("/v1/models/{}:explain", json={"instances": [1]}).status_code == 404


def test_the_worker_count_holds_whatever_name_the_config_uses(tmp_path):
    """With settings under the wrong name, TorchServe would start its default of six workers."""
    archive = pack(
        PROBE,
        tmp_path / "out",
        "--set",
        f"handler.loads={tmp_path / 'loads'}",
        "--no-trial",
        name="testmodel",
    )
    wrong = {"newmodel": {"1.0": {"marName": "testmodel.mar", "minWorkers": 1, "maxWorkers": 1}}}
    properties = f"load_models=all\ndefault_workers_per_model=6\nmodels={json.dumps(wrong)}"
    with stock_torchserve(archive.parent, "testmodel", properties) as server:
        assert at_once(lambda n: server.predict([n]), range(32)) == [[n] for n in range(32)]
        assert loads_in(tmp_path) == [worker["pid"] for worker in describe(server)["workers"]]
        assert len(loads_in(tmp_path)) == 1


GUARDED = """
import os
from ts.torch_handler.base_handler import BaseHandler
from surehand import guarded

@guarded
class Classic(BaseHandler):
    def initialize(self, context):
        with open({loads!r}, "a") as file:
            print(os.getpid(), file=file)

    def handle(self, data, context):
        self.initialize(context)
        return [row["body"] for row in data]
"""


@pytest.fixture(scope="module")
def troubled(tmp_path_factory):
    """One TorchServe with four archives."""
    folder = tmp_path_factory.mktemp("troubled")
    for name, code in {
        "broken": "import surehand_no_such_module\n",
        "flaky": (
            "import os\nfrom surehand import Handler\nclass Flaky(Handler):\n"
            f"    def load(self, *_): os.stat({str(folder / 'mounted')!r})\n"
            "    def predict(self, items): return items\n"
        ),
        "classic": GUARDED.format(loads=str(folder / "loads")),
    }.items():
        (folder / name).mkdir()
        (folder / name / f"{name}.py").write_text(code)
    store = pack(folder / "broken/broken.py", folder / "out", "--no-trial", name="broken").parent
    plain_archive(folder / "flaky/flaky.py", store, name="flaky")
    plain_archive(folder / "classic/classic.py", store, name="classic")
    (folder / "hasty.yaml").write_text("responseTimeout: 3")
    plain_archive(PROBE, store, "--config-file", folder / "hasty.yaml", name="hasty")
    with stock_torchserve(store, "hasty", "load_models=all\ndefault_workers_per_model=1") as server:
        server.folder = folder
        yield server


def test_an_import_error_reaches_callers_and_the_log_plainly(troubled):
    response = troubled.post("/predictions/broken", json=[1])
    cause = (
        "Importing broken.py failed: ModuleNotFoundError: No module named 'surehand_no_such_module'"
    )
    assert (response.status_code, response.json()["code"]) == (503, "not_ready")
    assert cause in response.json()["error"]
    troubled.wait_for(lambda: f"broken cannot serve. {cause}" in troubled.log, "the log line")
    assert "ts.torch_handler.broken" not in troubled.log


def test_a_failed_load_is_a_503_until_it_succeeds(troubled):
    assert (
        "Flaky.load failed: FileNotFoundError. The server's log has more"
        in troubled.post("/predictions/flaky", json=[1]).json()["error"]
    )
    (troubled.folder / "mounted").touch()
    troubled.wait_for(lambda: troubled.post("/predictions/flaky", json=[1]).is_success, "a retry")


def test_a_504_comes_before_torchserve_would_kill_the_worker(troubled):
    pid = troubled.predict([0], tell=True)[0]["pid"]
    assert troubled.v1([0] * 1000, pause=0.5).status_code == 504
    assert troubled.predict([0], tell=True)[0]["pid"] == pid


def test_a_hang_is_explained_even_where_torchserve_kills_before_chunk_timeout(troubled):
    assert troubled.v1(["hang"]).status_code == 500
    troubled.wait_for(lambda: "in wait_for_ever" in troubled.log, "the stack of the hang")


def test_a_guarded_classic_handler_loads_once(troubled):
    for n in range(3):
        assert troubled.post("/predictions/classic", json={"n": n}).json() == {"n": n}
    assert len(loads_in(troubled.folder)) == 1
