"""A `StreamHandler` where there are no events: its pieces arrive joined."""

import copy
import json
import zipfile

import pytest
import yaml

from hosts.test_streams import HANDLER, all_events, piece
from support import seldon as seldon_core
from support.mms import stock_mms
from support.probes import grpc_call, infer_request
from support.servers import surehand


@pytest.fixture(scope="module")
def stream_archive(tmp_path_factory):
    folder = tmp_path_factory.mktemp("joined")
    result = surehand("pack", HANDLER, "--name", "model", "--out", folder)
    assert "ScriptedStream answered 1 of 1 examples" in result.stdout
    return folder / "model-store/model.mar"


@pytest.fixture
def _every_host(pytestconfig):
    if not pytestconfig.getoption("--every-host"):
        pytest.skip("`make test-hosts` installs that host")


def check_joined(server):
    server.http.headers["accept"] = "text/event-stream"
    assert server.predict(["a b", "c"], upper=True) == ["A B ", "C "]
    assert server.v1(["a fail"]).json()["code"] == "model_failed"


@pytest.mark.usefixtures("_every_host")
def test_multi_model_server(stream_archive):
    with stock_mms(stream_archive) as server:
        check_joined(server)


@pytest.mark.usefixtures("_every_host")
def test_seldon(stream_archive, tmp_path):
    with zipfile.ZipFile(stream_archive) as files:
        files.extractall(tmp_path)
    with seldon_core.seldon(tmp_path, "surehand.SeldonModel") as server:
        check_joined(server)
        with seldon_core.over_grpc(server) as twin:
            check_joined(twin)


def test_check_passes_the_archive(stream_archive):
    result = surehand("check", stream_archive)
    assert result.returncode == 0, result.stdout


def test_predict_scores_a_file(stream_archive, tmp_path):
    (tmp_path / "in.jsonl").write_text('"a b"\n"c fail"\n')
    files = ["--input", tmp_path / "in.jsonl", "--output", tmp_path / "out.jsonl"]
    result = surehand("predict", stream_archive, *files)
    assert result.returncode == 0, result.stdout
    good, bad = map(json.loads, (tmp_path / "out.jsonl").read_text().splitlines())
    assert (good["answer"], bad["code"]) == ("a b ", "model_failed")


@pytest.mark.slow
def test_tune_measures_the_joined_answers(tmp_path):
    (tmp_path / "in.txt").write_text("".join(f"text {number}\n" for number in range(100)))
    files = ["--samples", tmp_path / "in.txt", "--out", tmp_path / "out.yaml"]
    result = surehand("tune", HANDLER, *files, "--time", 5, "--set", "workers=1")
    assert result.returncode == 0, result.stdout
    assert "surehand" in yaml.safe_load((tmp_path / "out.yaml").read_text())


def test_v2_and_grpc_join_the_pieces(kserve_model):
    words = copy.copy(kserve_model)
    words.name = "words"
    tensor = {"name": "x", "shape": [1], "datatype": "BYTES", "data": ["a b"]}
    headers = {"accept": "text/event-stream"}
    response = words.post("/v2/models/{}/infer", json={"inputs": [tensor]}, headers=headers)
    assert response.json()["outputs"][0]["data"] == ["ab"]
    request = infer_request(words, "BYTES", [1], bytes_contents=[b"a b"])
    reply = grpc_call(words, "/inference.GRPCInferenceService/ModelInfer", request)
    assert [*reply.outputs[0].contents.bytes_contents, *reply.raw_output_contents] == [b"ab"]


def test_kserve_model_joins_the_pieces_or_streams_them(kserve_model):
    response = kserve_model.post("/v1/models/words:predict", json={"instances": ["a b"]})
    assert response.json() == {"predictions": ["ab"]}
    events = all_events(kserve_model, {"instances": ["a b"]}, path="/v1/models/words:predict")
    assert events == [piece("a"), piece("b"), "[DONE]"]
