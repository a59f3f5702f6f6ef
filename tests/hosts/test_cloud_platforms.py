"""The image's entry point under the command and variables of SageMaker and Vertex AI.

These start it outside any container, on loopback, with local folders in place of buckets.
"""

import json
import os
import sys
from contextlib import contextmanager

import psutil
import pytest

from support.cluster.image import instructions
from support.projects import ECHO, write_tree
from support.sagemaker import greeter, tarball
from support.servers import REPO, at_once, running
from surehand.cli.container import serve_arguments
from surehand.cli.ports import free_ports

STEPS = dict(instructions(REPO / "plugins/Dockerfile"))
ENTRY_POINT, COMMAND = json.loads(STEPS["ENTRYPOINT"]), json.loads(STEPS["CMD"])
PREDICT = "/v1/endpoints/12/deployedModels/34:predict"
HEALTH = "/v1/endpoints/12/deployedModels/34"


@contextmanager
def container(arguments, port_variable, variables, health="/ping"):
    [port] = free_ports(1)
    moves = {
        "python": sys.executable,
        "--host=0.0.0.0": "--host=127.0.0.1",
        "--grpc-port=8081": "--grpc-port=0",
    }
    command = [moves.get(each, each) for each in (*ENTRY_POINT, *arguments)]
    environment = {name: str(value) for name, value in {**variables, port_variable: port}.items()}
    with running(command, env=environment) as server:
        server.url = f"http://127.0.0.1:{port}"
        server.wait_for(lambda: server.get(health).status_code == 200, "the health check")
        yield server


def on_sagemaker(base, **variables):
    return container(["serve"], "SAGEMAKER_BIND_TO_PORT", {"SAGEMAKER_BASE_DIR": base, **variables})


def on_vertex(uri, predict=PREDICT, **variables):
    variables |= {"AIP_STORAGE_URI": uri, "AIP_PREDICT_ROUTE": predict, "AIP_HEALTH_ROUTE": HEALTH}
    return container(COMMAND, "AIP_HTTP_PORT", variables, HEALTH)


@pytest.mark.parametrize(
    ("variables", "arguments", "expected"),
    [
        ({}, COMMAND, " ".join(COMMAND)),
        ({}, ["/models", "--watch"], "/models --watch"),
        ({}, ["serve"], "/opt/ml/model --name=model --port=8080 --grpc-port=0 --host=H"),
        (
            {"SAGEMAKER_BIND_TO_PORT": "9000", "SAGEMAKER_SAFE_PORT_RANGE": "9000-9999"},
            ["serve"],
            "/opt/ml/model --name=model --port=9000 --grpc-port=9999 --host=H",
        ),
        (
            {"AIP_HTTP_PORT": "8081", "AIP_STORAGE_URI": ""},
            ["/mnt/models", "--grpc-port=8081"],
            "--name=model /mnt/models --grpc-port=0 --port=8081",
        ),
        (
            {"AIP_HTTP_PORT": "7080", "AIP_STORAGE_URI": "gs://bucket/model"},
            ["/own", "--name=news"],
            "--name=model /own --name=news --port=7080",
        ),
    ],
)
def test_the_arguments_on_each_platform(monkeypatch, variables, arguments, expected):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert " ".join(serve_arguments("--host=H", arguments)) == expected


@pytest.mark.slow
def test_sagemaker_runs_a_script_whose_faults_harm_no_other_request(tmp_path):
    greeter(tmp_path / "model")
    variables = {"SAGEMAKER_TS_BATCH_SIZE": 4, "SAGEMAKER_TS_RESPONSE_TIMEOUT": 1}
    with on_sagemaker(tmp_path, **variables) as server:
        names = ["Ada", "crash", "Bo", "hang", "Cy"]
        responses = at_once(lambda name: server.post("/invocations", json=name), names)
        assert [each.status_code for each in responses] == [200, 500, 200, 500, 200]
        assert [each.json() for each in responses[::2]] == ["Hello Ada!", "Hello Bo!", "Hello Cy!"]
        assert "in transform_fn" in server.log
    assert server.process.returncode == 0
    assert (tmp_path / "model/weights/greeting.txt").exists()


@pytest.mark.slow
def test_sagemaker_runs_a_surehand_handler(tmp_path):
    write_tree(tmp_path / "model", {"handler.py": ECHO})
    with on_sagemaker(tmp_path) as server:
        for path in ("/invocations", "/invocations?model_name=model", "/models/model/invoke"):
            assert server.post(path, json=["a", "b"]).json() == ["a", "b"]
        assert server.post("/invocations", json={"instances": ["a"]}).json() == {
            "predictions": ["a"]
        }
        assert server.post("/invocations", json=[1]).status_code == 400
        assert server.post("/models/absent/invoke", json=["a"]).status_code == 404


@pytest.mark.slow
def test_sagemaker_runs_a_ready_made_model(tmp_path):
    import torch

    folder = write_tree(tmp_path / "model", {"model-config.yaml": "surehand: {workers: 1}"})
    torch.jit.trace(torch.nn.ReLU(), torch.zeros(1, 2)).save(folder / "model.pt")
    with on_sagemaker(tmp_path) as server:
        answer = server.post("/invocations", json={"instances": [[-1.0, 2.0]]}).json()
    assert answer == {"predictions": [[0, 2]]}


@pytest.mark.slow
def test_vertex_runs_a_surehand_handler(tmp_path):
    with on_vertex(write_tree(tmp_path, {"handler.py": ECHO}), SUREHAND_API_KEY="k" * 32) as server:
        body = {"instances": ["a", "b"], "parameters": {}}
        assert server.post(PREDICT, json=body).status_code == 401
        server.http.headers["authorization"] = f"Bearer {'k' * 32}"
        assert server.post(PREDICT, json=body).json() == {"predictions": ["a", "b"]}
        assert server.post(PREDICT.replace("34", "35"), json=body).status_code == 404


@pytest.mark.slow
@pytest.mark.parametrize(
    ("models", "route"), [(["only"], "/predict"), (["other", "only"], "/predictions/only")]
)
def test_vertex_runs_a_classic_model(tmp_path, models, route):
    for name in models:
        tarball(greeter(tmp_path / name, name), tmp_path / f"bucket/{name}.tar.gz")
    with on_vertex(tmp_path / "bucket", route) as server:
        assert server.post(route, json="Ada").json() == "only Ada!"


@pytest.fixture(scope="module")
def multi_model(tmp_path_factory):
    base = tmp_path_factory.mktemp("ml")
    # This one is left from before a restart, and only SageMaker may load it.
    write_tree(base / "models/left/model", {"MAR-INF/MANIFEST.json": "{}", "handler.py": ""})
    with on_sagemaker(base, SAGEMAKER_MULTI_MODEL="true") as server:
        server.models = base / "models"
        yield server


def load(server, name, url=None, **more):
    url = server.models / name / "model" if url is None else url
    return server.post("/models", json={"model_name": name, "url": str(url), **more}).status_code


def loaded(server):
    return {each["modelName"]: each["modelUrl"] for each in server.get("/models").json()["models"]}


def unload(server, name):
    return server.http.delete(f"{server.url}/models/{name}").status_code


@pytest.mark.slow
def test_sagemaker_loads_invokes_and_unloads_models(multi_model):
    server = multi_model
    folders = {name: greeter(server.models / name / "model", name) for name in ("Hi", "Yo")}
    folders["echo"] = write_tree(server.models / "echo/model", {"handler.py": ECHO})
    assert loaded(server) == {}
    assert at_once(lambda name: load(server, name, initial_workers=9), list(folders)) == [200] * 3
    assert loaded(server) == {name: str(folder) for name, folder in folders.items()}
    assert len(server.get("/models/Hi").json()[0]["workers"]) == 1
    answers = [server.post(f"/models/{name}/invoke", json="Ada").json() for name in ("Hi", "Yo")]
    assert answers == ["Hi Ada!", "Yo Ada!"]
    assert server.post("/models/echo/invoke", json=["a"]).json() == ["a"]
    assert load(server, "Hi", folders["Yo"]) == 409
    assert server.http.put(f"{server.url}/models/Hi?min_worker=9").status_code == 405

    # The file is sparse, and so takes no room on the disk.
    large = greeter(server.models / "large/model", **{"weights.bin": ""})
    os.truncate(large / "weights.bin", 2 * psutil.virtual_memory().total)
    assert load(server, "large") == 507
    (large / "weights.bin").unlink()

    assert [unload(server, name) for name in (*folders, "Hi")] == [200, 200, 200, 404]
    assert server.post("/models/Hi/invoke", json="Ada").status_code == 404
    assert (loaded(server), server.descendants()) == ({}, [])
    assert (folders["Hi"] / "code/inference.py").exists()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("code", "status"),
    [("bytearray(2**62)", 507), ("import os; os.kill(os.getpid(), 9)", 507), ("1 / 0", 500)],
)
def test_a_load_that_runs_out_of_memory_gets_a_507(multi_model, code, status):
    script = f"def model_fn(model_dir): {code}"
    write_tree(multi_model.models / "failing/model", {"code/inference.py": script})
    assert load(multi_model, "failing") == status
    assert loaded(multi_model) == {}
    assert multi_model.get("/ping").status_code == 200


@pytest.mark.slow
def test_only_a_folder_inside_the_models_folder_is_loaded(multi_model):
    models = multi_model.models
    outside = greeter(models.with_name("models-outside"))
    (models / "link").symlink_to(outside)
    file = tarball(outside, models / "file.tar.gz")
    urls = [outside, models / "link", models / "../models-outside", f"file://{outside}", models]
    for url in [*urls, file, models / "absent", "left/model", "", f"{models}/\0", "/a" * 9000]:
        assert load(multi_model, "stranger", url) == 400, url
    assert load(multi_model, "", greeter(models / "nameless")) == 400
    assert multi_model.post("/v2/repository/models/file/load").status_code == 404
    assert loaded(multi_model) == {}
