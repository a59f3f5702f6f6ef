"""The Dockerfiles. No image is built: their steps run in a clean virtual environment."""

import os
import re
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

import pytest

from support.cluster.image import Image, instructions
from support.cluster.manifests import PLUGINS, TAKEN_OVER, document, expanded, variables
from support.cluster.pods import pod_of
from support.projects import write_tree
from support.servers import REPO, pack, plain_archive

CPU, CUDA = (instructions(PLUGINS / name) for name in ("Dockerfile", "Dockerfile.cuda"))
RUNTIME = document("--kind", "runtime", "--image", "surehand")["spec"]["containers"][0]
GREETER = """
from surehand import Handler

class Greeter(Handler):
    def load(self, model_dir, device):
        return (model_dir / "greeting.txt").read_text()

    def predict(self, names: list[str]) -> list[str]:
        return [f"{self.model} {name}{self.options['end']}" for name in names]
"""
DOUBLER = """
from ts.torch_handler.base_handler import BaseHandler

class Doubler(BaseHandler):
    def initialize(self, context):
        self.initialized = True

    def handle(self, data, context):
        return [[2 * number for number in each["data"]] for each in data]
"""
EXTENSION = """
#include <Python.h>
static PyModuleDef module = {PyModuleDef_HEAD_INIT, "launcher", "compiled"};
PyMODINIT_FUNC PyInit_launcher(void) { return PyModule_Create(&module); }
"""
STOCK_CONFIG = """
inference_address=http://127.0.0.1:8085
management_address=http://127.0.0.1:8085
enable_envvars_config=true
install_py_dep_per_model=true
NUM_WORKERS=1
job_queue_size=10
model_store=/mnt/models/model-store
model_snapshot={"name":"startup.cfg","modelCount":1,"models":{"mnist":{"1.0":{"defaultVersion":true,\
"marName":"model.mar","minWorkers":1,"maxWorkers":5,"batchSize":1,"maxBatchDelay":10}}}}
"""


def test_the_cuda_image_differs_only_in_its_torch_its_driver_its_compiler_and_accelerate():
    def shared(steps):
        own = ("TORCH_INDEX=", "NVIDIA_", "apt-get ")
        return [
            step for step in steps if not step[1].startswith(own) and "accelerate==" not in step[1]
        ]

    assert shared(CUDA) == shared(CPU)


def test_the_builder_is_sent_just_what_is_copied():
    copied = {source for keyword, rest in CPU if keyword == "COPY" for source in rest.split()[:-1]}
    rules = (REPO / ".dockerignore").read_text().splitlines()
    assert "*" in rules
    assert {rule[1:] for rule in rules if rule.startswith("!")} == copied


def test_the_jar_goes_in_the_step_that_installs_it():
    """An image keeps every layer, so a later step would only hide the file."""
    [step] = [rest for keyword, rest in CPU if keyword == "RUN" and "$EXTRAS" in rest]
    assert re.search(r"&& rm \S+/model-server\.jar$", step)


def test_the_user_is_a_number_as_run_as_non_root_needs():
    assert int(dict(CPU)["USER"].partition(":")[0]) > 0


@pytest.mark.cluster
@pytest.mark.skipif(not shutil.which("apt-get"), reason="The image's packages are Debian's.")
def test_the_cuda_images_packages_compile_an_extension_as_triton_does(tmp_path):
    root, work = tmp_path / "root", write_tree(tmp_path / "work", {"launcher.c": EXTENSION})
    root.mkdir()
    Image(root, CUDA[: CUDA.index(("WORKDIR", "/src"))])
    debian = root / "debian"
    # With these, gcc uses none of this machine's programs, C headers or start-up files.
    command = [debian / "usr/bin/gcc", f"--sysroot={debian}"]
    libraries = debian / "usr/lib" / sysconfig.get_config_var("MULTIARCH")
    environment = {"PATH": debian / "usr/bin", "LD_LIBRARY_PATH": libraries}
    command += ["launcher.c", "-O3", "-shared", "-fPIC", "-o", "launcher.so"]
    command += [f"-I{sysconfig.get_path('include')}"]
    subprocess.run(command, cwd=work, env=environment, check=True)
    use = [sys.executable, "-c", "import launcher; print(launcher.__doc__)"]
    assert subprocess.check_output(use, cwd=work, text=True) == "compiled\n"


@pytest.fixture(scope="module")
def image(tmp_path_factory):
    # From an empty index pip takes only a wheel that it has at hand, and never gigabytes of CUDA.
    index = os.environ.get("TORCH_INDEX") or tmp_path_factory.mktemp("index").as_uri()
    with tempfile.TemporaryDirectory() as root:  # pytest's folders are closed to other users.
        Path(root).chmod(0o755)
        yield Image(Path(root), CPU, TORCH_INDEX=index)


@pytest.mark.cluster
def test_the_image_has_no_jar_and_says_so_if_asked_for_torchserve(image):
    assert list(image.root.rglob("site-packages/ts/context.py"))
    assert list(image.root.rglob("*.jar")) == []
    result = image.execute("surehand", "serve", image.root / "mnt", "--server", "torchserve")
    assert result.returncode != 0
    [line] = result.stderr.splitlines()
    assert "model-server.jar is missing" in line
    assert "Leave out --server" in line


@pytest.mark.cluster
def test_a_pod_serves_a_packed_folder_under_the_services_name(image, tmp_path):
    from support.probes import grpc_call, infer_request

    project = write_tree(tmp_path / "greeter", {"handler.py": GREETER, "greeting.txt": "Hello"})
    pack(project, tmp_path / "dist", name="my_model")
    image.mount(tmp_path / "dist")
    for place in ("mnt/models", "opt/surehand"):
        assert "Permission denied" in image.execute("touch", image.root / place / "new").stderr
    flags = ["--mode=knative", "--protocol=grpc-v2", "--set=handler.end=, $(HOME)"]
    service = document("pvc://models", "--name=news", *flags, "--set=max_items=2")
    [container] = pod_of(RUNTIME, service)["spec"]["containers"]
    command = container["command"] + [expanded(each) for each in container["args"]]

    with image.start(command, variables(container)) as server:
        server.name, port = "news", server.url.rpartition(":")[2]
        ready = container["readinessProbe"]["httpGet"]["path"]
        server.wait_for(lambda: server.get(ready).is_success, "the readiness probe")
        assert server.predict(["Ada"]) == ["Hello Ada, $(HOME)"]
        assert server.v1(["a", "b", "c"]).status_code == 413
        request = infer_request(server, "BYTES", [1], bytes_contents=[b"Ada"])
        answer = grpc_call(server, "/inference.GRPCInferenceService/ModelInfer", request)
        assert b"Hello Ada" in answer.SerializeToString()
        assert server.get("/metrics").is_success
        live = [
            each.replace("8080", port) for each in container["livenessProbe"]["exec"]["command"]
        ]
        assert image.execute(*live).returncode == 0
        assert image.execute(*(each.replace("/live", "/none") for each in live)).returncode == 1
    assert server.process.returncode == 0


@pytest.mark.cluster
def test_a_pod_takes_over_a_torchserve_services_storage(image, tmp_path):
    storage = write_tree(tmp_path / "storage", {"config/config.properties": STOCK_CONFIG})
    handler = write_tree(tmp_path, {"doubler.py": DOUBLER}) / "doubler.py"
    plain_archive(handler, storage / "model-store")
    image.mount(storage)
    [container] = pod_of(RUNTIME, TAKEN_OVER)["spec"]["containers"]

    with image.start(container["command"] + container["args"], variables(container)) as server:
        server.name, ready = "mnist", container["readinessProbe"]["httpGet"]["path"]
        server.wait_for(lambda: server.get(ready).is_success, "the readiness probe")
        assert server.predict([{"data": [1, 2]}, {"data": [3]}]) == [[2, 4], [6]]
        tensor = {"name": "x", "datatype": "INT64", "shape": [2], "data": [1, 2]}
        answer = server.post("/v2/models/{}/infer", json={"id": "1", "inputs": [tensor]}).json()
        assert answer["outputs"][0]["data"] == [2, 4]
        assert server.get("/v1/models/mnist").json()["ready"]
        failed = server.v1([{"other": 1}])
        assert (failed.status_code, list(failed.json())) == (500, ["error"])
    assert server.process.returncode == 0


@pytest.mark.cluster
def test_the_images_own_command_serves_a_bare_model(image):
    from support.huggingface_models import close_to, pipeline, text_model

    folder = text_model("BertForSequenceClassification")
    image.mount(folder)
    with image.start(image.command, {}) as server:
        server.name = "models"
        server.wait_for(lambda: server.get("/v2/health/ready").is_success, "the model")
        assert server.get("/v2/health/live").is_success
        assert server.predict(["good"]) == close_to(pipeline("text-classification", folder)("good"))
