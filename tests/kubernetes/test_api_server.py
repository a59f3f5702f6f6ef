"""The manifests, on a real API server with KServe's CRDs."""

import json
from itertools import product

import pytest
import yaml

from support.cluster.api_server import api_server, read_crds
from support.cluster.manifests import (
    EXAMPLES,
    NEWS,
    PLUGINS,
    TAKEN_OVER,
    TREACHEROUS,
    document,
    printed,
)
from support.cluster.pods import pod_of

pytestmark = pytest.mark.cluster

RUNTIME = yaml.safe_load((PLUGINS / "serving-runtime.yaml").read_text())["spec"]["containers"][0]
# The service states all that matters of KServe's own.
STOCK = {"name": "kserve-container", "image": "torchserve", "args": ["torchserve", "--start"]}
VARIANTS = [
    (*NEWS, "--runtime", runtime, "--mode", mode, "--protocol", protocol, *size.split())
    for runtime, mode, protocol, size in product(
        ["surehand", "torchserve"],
        ["standard", "knative"],
        ["v1", "v2", "grpc-v2"],
        ["--cpu 500m --memory 1.5G", "--gpus 2 --replicas 1-4"],
    )
] + [(*NEWS, "--api-key-secret", "keys", "--set", "handler.a=$(b)", "--set", "timeout=168h")]


@pytest.fixture(scope="module")
def kubectl(request, tmp_path_factory):
    crds = read_crds(request.config.getoption("--crds"))
    with api_server(tmp_path_factory.mktemp("cluster"), crds) as kubectl:
        yield kubectl


@pytest.mark.parametrize("file", EXAMPLES)
def test_each_file_is_stored_as_written(kubectl, file):
    text = (PLUGINS / file).read_text()
    [stored] = kubectl.admitted(text)
    assert stored["spec"] == yaml.safe_load(text)["spec"]


def test_every_kind_of_service_is_admitted(kubectl):
    assert len(kubectl.admitted("".join(printed(*each) for each in VARIANTS))) == len(VARIANTS)


def test_a_canary_and_its_service_account_are_stored(kubectl):
    flags = ["--mode=knative", "--service-account=007"]
    texts = [printed(*NEWS, *flags, f"--canary={percent}") for percent in (0, 10)]
    stored = [each["spec"]["predictor"] for each in kubectl.admitted("".join(texts))]
    assert [each["canaryTrafficPercent"] for each in stored] == [0, 10]
    assert [each["serviceAccountName"] for each in stored] == ["007", "007"]


@pytest.mark.parametrize(
    ("file", "right", "wrong", "complaint"),
    [
        ("service.yaml", "storageUri", "storageURI", "unknown field"),
        ("service.yaml", '"4Gi"', "4GB", "should match"),
        ("serving-runtime.yaml", '"1"', "1", "must be of type string"),
        ("cluster-serving-runtime.yaml", "readinessProbe", "readynessProbe", "unknown field"),
    ],
)
def test_a_mistake_is_refused(kubectl, file, right, wrong, complaint):
    result = kubectl.try_to_create((PLUGINS / file).read_text().replace(right, wrong))
    assert result.returncode == 1
    assert complaint in result.stderr


def test_kubernetes_reads_text_as_text(kubectl):
    option = "handler.a=\"b\": 'c' # d\n---\n\t\\ \x85\u2028é\U0001f600 "
    texts = [
        printed(*NEWS, "--api-key-secret", word, "--image", word, "--set", option)
        for word in TREACHEROUS
    ]
    for word, stored in zip(TREACHEROUS, kubectl.admitted("".join(texts)), strict=True):
        model = stored["spec"]["predictor"]["model"]
        assert model["image"] == model["env"][-1]["valueFrom"]["secretKeyRef"]["name"] == word
        assert model["args"] == [f"--set={option}"]


def test_every_pod_meets_the_restricted_level(kubectl):
    pods = [
        pod_of(STOCK if "torchserve" in each else RUNTIME, document(*each)) for each in VARIANTS
    ]
    stored = kubectl.admitted("\n".join(map(json.dumps, pods)))
    assert [pod["status"]["qosClass"] for pod in stored] == ["Guaranteed"] * len(VARIANTS)


def test_a_service_that_names_only_its_model_gets_a_restricted_pod(kubectl):
    service = {"metadata": {"name": "news"}, "spec": {"predictor": {"model": {}}}}
    assert kubectl.admitted(json.dumps(pod_of(RUNTIME, service)))


def test_a_torchserve_service_that_names_the_runtime_is_admitted_with_its_pod(kubectl):
    [service] = kubectl.admitted(json.dumps(TAKEN_OVER))
    assert service["spec"] == TAKEN_OVER["spec"]
    assert kubectl.admitted(json.dumps(pod_of(RUNTIME, service)))


def test_a_pod_that_may_run_as_root_is_refused(kubectl):
    pod = pod_of(RUNTIME, document(*NEWS))
    del pod["spec"]["containers"][0]["securityContext"]["runAsNonRoot"]
    assert 'violates PodSecurity "restricted' in kubectl.try_to_create(json.dumps(pod)).stderr
