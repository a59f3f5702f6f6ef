import re

import pytest
import yaml
from hypothesis import example, given, settings
from hypothesis import strategies as st

from support.cluster.manifests import (
    EXAMPLES,
    NEWS,
    PLUGINS,
    TAKEN_OVER,
    TREACHEROUS,
    attempt,
    document,
    expanded,
    predictor,
    printed,
    run,
    variables,
)
from support.projects import assert_plain_error
from support.servers import REPO, surehand
from support.strategies import any_text
from surehand.core.errors import SetupError
from surehand.core.settings import settings_from_environment
from surehand.kubernetes.manifests import inference_service, to_yaml
from surehand.kubernetes.spec import (
    ServiceSpec,
    cpu_quantity,
    image_name,
    memory_quantity,
    storage_uri,
)
from surehand.torchserve_files.generator.profiles import Profile, find_target

TORCHSERVE = ("--runtime", "torchserve")
awkward_text = any_text | st.lists(
    st.sampled_from([*"{}$()\n\r\t\0\x85\u2028\"'\\#:-&*!%|> a", "---", "$(HOME)", "\U0001f600"])
).map("".join)


def test_the_files_in_plugins_are_what_the_command_prints():
    files = {path.name: path.read_text() for path in PLUGINS.glob("*.yaml")}
    del files["prometheus-alerts.yaml"]  # It is not a manifest.
    assert files
    assert files == {name: printed(*arguments) for name, arguments in EXAMPLES.items()}


def test_the_manuals_commands_print_manifests():
    manual = (REPO / "docs/guides/kubernetes.md").read_text()
    lines = re.findall(r"^surehand manifest (.*) \|", manual, re.MULTILINE)
    kinds = [document(*line.split())["kind"] for line in lines]
    assert kinds == ["ServingRuntime", *["InferenceService"] * 3]


def test_a_mistake_is_one_line_and_no_manifest():
    result = surehand("manifest", "s3://models/news", "--name", "My_News")
    assert_plain_error(result, "--name", "such as my-news")
    assert result.stdout.count("\n") == 1


@pytest.mark.parametrize("protocol", ["v1", "v2", "grpc-v2"])
def test_the_runtime_offers_what_a_service_asks_for(protocol):
    model = predictor("--protocol", protocol)["model"]
    runtime = document("--kind", "runtime", "--image", "surehand")
    assert model["runtime"] == runtime["metadata"]["name"]
    assert model["modelFormat"]["name"] == runtime["spec"]["supportedModelFormats"][0]["name"]
    assert model["protocolVersion"] == protocol
    assert protocol in runtime["spec"]["protocolVersions"]
    assert model["ports"][0]["containerPort"] == (8081 if protocol == "grpc-v2" else 8080)


def test_a_revision_goes_into_the_uri():
    service = document("hf://owner/model", *NEWS[1:], "--revision", "v1.0")
    assert service["spec"]["predictor"]["model"]["storageUri"] == "hf://owner/model:v1.0"


def test_the_runtime_takes_a_torchserve_service_only_if_named():
    model = TAKEN_OVER["spec"]["predictor"]["model"]
    runtime = document("--kind", "runtime", "--image", "surehand")
    assert model["runtime"] == runtime["metadata"]["name"]
    offer = {**model["modelFormat"], "version": "1", "autoSelect": False}
    assert offer in runtime["spec"]["supportedModelFormats"]


@pytest.mark.parametrize(("timeout", "seconds"), [("500ms", 0.5), ("2min", 120), ("1h", 3600)])
def test_a_request_ends_before_its_route_and_its_pod(timeout, seconds):
    spec = predictor("--set", f"timeout={timeout}")
    pause = spec["model"]["lifecycle"]["preStop"]["sleep"]["seconds"]
    assert float(variables(spec["model"])["SUREHAND_TIMEOUT"]) == seconds
    assert seconds < spec["timeout"] < spec["terminationGracePeriodSeconds"] - pause < seconds + 20


def test_settings_come_back_out_of_the_variables(monkeypatch):
    assignments = ["Max-Body-Bytes=5MB", "workers=auto", "max_batch_cost=1e17", "timeout=1ms"]
    model = predictor("--gpus", "2", *(f"--set={each}" for each in assignments))["model"]
    for name, value in variables(model).items():
        monkeypatch.setenv(name, value)
    assert settings_from_environment() == {
        "max_body_bytes": 5_000_000,
        "workers": None,
        "max_batch_cost": 1e17,
        "timeout": 0.001,
        "chunk_timeout": 0.00025,
        "device": "cuda",
    }
    assert model["resources"]["limits"]["nvidia.com/gpu"] == "2"


@pytest.mark.parametrize(
    ("flags", "seconds"),
    [
        ("", None),
        ("--set timeout=360", None),
        ("--set timeout=358", "89.5"),
        ("--set timeout=60", "15.0"),
        ("--set timeout=60 --set chunk_timeout=50", "50"),
    ],
)
def test_a_short_timeout_leaves_time_to_name_a_hanging_input(flags, seconds):
    assert variables(predictor(*flags.split())["model"]).get("SUREHAND_CHUNK_TIMEOUT") == seconds


@pytest.mark.parametrize(("old", "new"), [("Serverless", "Knative"), ("RawDeployment", "Standard")])
def test_a_mode_is_written_under_the_name_given(old, new):
    """KServe before 0.16 ignores the new names."""
    manifest = printed(*NEWS, "--mode", new.lower())
    assert f"deploymentMode: {new}\n" in manifest
    assert printed(*NEWS, "--mode", old.lower()) == manifest.replace(new, old)


@pytest.mark.parametrize("runtime", ["surehand", "torchserve"])
@pytest.mark.parametrize("protocol", ["v1", "v2", "grpc-v2"])
def test_only_the_pair_that_drops_parameters_gets_a_warning(runtime, protocol):
    result = run(*NEWS, "--runtime", runtime, "--protocol", protocol)
    assert f"protocolVersion: {protocol}" in result.stdout
    is_lossy = (runtime, protocol) == ("torchserve", "grpc-v2")
    assert bool(re.match("warning: .*parameters.*--protocol v2", result.stderr)) == is_lossy


@pytest.mark.parametrize(
    ("mode", "length", "namespace_length"),
    [("standard", 45, None), ("standard", 46, 6), ("rawdeployment", 48, 4), ("knative", 53, None)],
)
def test_a_name_too_long_for_the_default_namespace_gets_a_warning(mode, length, namespace_length):
    warning = run(NEWS[0], "--name", "n" * length, "--mode", mode).stderr
    if namespace_length:
        assert len(f"{'n' * length}-predictor-{'s' * namespace_length}") == 63
        assert f"namespace of up to {namespace_length} characters" in warning
    else:
        assert warning == ""


def test_a_gpu_on_the_runtimes_image_gets_a_hint():
    [hint] = run(*NEWS, "--gpus", "1").stderr.splitlines()
    assert "Dockerfile.cuda" in hint
    for flags in ((), ("--gpus", "1", "--image", "a"), ("--gpus", "1", *TORCHSERVE)):
        assert run(*NEWS, *flags).stderr == ""


def test_the_key_comes_from_a_secret():
    assert predictor("--api-key-secret", "keys")["model"]["env"][-1] == {
        "name": "SUREHAND_API_KEY",
        "valueFrom": {"secretKeyRef": {"name": "keys", "key": "api-key"}},
    }


@pytest.mark.parametrize("runtime", ["surehand", "torchserve"])
def test_a_service_account_is_the_pods(runtime):
    plain = predictor("--runtime", runtime)
    named = predictor("--runtime", runtime, "--service-account", "model-reader")
    assert "serviceAccountName" not in plain
    assert named == {**plain, "serviceAccountName": "model-reader"}


@pytest.mark.parametrize("mode", ["knative", "serverless"])
@pytest.mark.parametrize("percent", [0, 10, 100])
def test_a_canary_changes_only_the_share_of_traffic(mode, percent):
    """Any other change would make a new revision each time that the share is raised."""
    plain, flags = predictor("--mode", mode), ("--mode", mode, "--canary", str(percent))
    assert "canaryTrafficPercent" not in plain
    assert predictor(*flags) == {**plain, "canaryTrafficPercent": percent}
    assert ("only if news is already running" in run(*NEWS, *flags).stderr) == (percent < 100)


@pytest.mark.parametrize("share", ["101", "-1", "0.1", "10%"])
def test_a_canary_is_a_whole_percentage(share):
    result = attempt(*NEWS, "--mode", "knative", "--canary", share)
    assert (result.exit_code, result.stdout) == (2, "")
    assert "--canary" in result.stderr


@pytest.mark.parametrize(
    ("flags", "scaling"),
    [
        ("--replicas 3", [3, 3, None, None]),
        ("--replicas 1-4", [1, 4, "cpu", 70]),
        ("--replicas 0-4 --mode knative --set max_batch_size=8", [0, 4, "concurrency", 8]),
    ],
)
def test_each_mode_scales_on_a_metric_that_it_has(flags, scaling):
    spec = predictor(*flags.split())
    keys = ("minReplicas", "maxReplicas", "scaleMetric", "scaleTarget")
    assert [spec.get(key) for key in keys] == scaling


@pytest.mark.parametrize("runtime", ["surehand", "torchserve"])
@pytest.mark.parametrize(("protocol", "port"), [("v2", "http1"), ("grpc-v2", "h2c")])
def test_knative_gets_nothing_that_it_refuses(runtime, protocol, port):
    """The rules are those of fieldmask.go and k8s_validation.go in knative/serving."""
    spec = predictor("--mode", "knative", "--runtime", runtime, "--protocol", protocol)
    assert not {"terminationGracePeriodSeconds", "securityContext", "volumes"} & set(spec)
    assert "lifecycle" not in spec["model"]
    assert [each["name"] for each in spec["model"]["ports"]] == [port]
    assert ("httpGet" in spec["model"]["livenessProbe"]) == (port == "http1")
    assert spec["timeout"] <= 600


@pytest.mark.parametrize(("gpus", "tag"), [("0", "0.12.0"), ("1", "0.12.0-gpu")])
def test_stock_torchserve_is_asked_for_its_newest_image(gpus, tag):
    model = predictor(*TORCHSERVE, "--gpus", gpus)["model"]
    assert (model["runtime"], model["modelFormat"]) == ("kserve-torchserve", {"name": "pytorch"})
    assert model["image"] == f"pytorch/torchserve-kfs:{tag}"
    assert not {"env", "args"} & set(model)


def test_stock_torchserve_gets_the_pod_that_its_profile_assumes():
    target = find_target(Profile.kserve, None, None, None)
    assert predictor(*TORCHSERVE)["model"]["resources"]["limits"] == {
        "cpu": str(target.cores),
        "memory": f"{target.memory / 2**30:g}Gi",
    }


@pytest.mark.parametrize(
    ("arguments", "phrase"),
    [
        ((), "surehand manifest s3://"),
        (NEWS[:1], "--name news"),
        (("--kind", "runtime"), "takes --image"),
        (("--kind", "runtime", "--image", "a", "--gpus", "0"), "belongs to each service"),
        (("--kind", "cluster-runtime", "--image", "{{.Name}}"), "not an image's name"),
        ((*NEWS, "--name", "1.news"), "such as news"),
        ((*NEWS, "--name", "news-"), "no dash last"),
        ((*NEWS, "--name", "news\n"), "cannot name a service"),
        ((*NEWS, "--name", "n" * 49), "up to 48"),
        ((*NEWS, "--name", "n" * 54, "--mode", "serverless"), "up to 53"),
        ((*NEWS, "--image", "https://example.com/surehand"), "no https://"),
        ((*NEWS, "--image", "me/Surehand"), "small letters"),
        ((*NEWS, "--image", ""), "not an image's name"),
        ((*NEWS, "--memory", "4GB"), "such as 4Gi"),
        ((*NEWS, "--memory", "512m"), "such as 4Gi"),
        ((*NEWS, "--memory", "4096"), "a unit"),
        ((*NEWS, "--memory", "4Mi"), "128Mi or more"),
        ((*NEWS, "--cpu", "0m"), "above 0"),
        ((*NEWS, "--cpu", "1,5"), "such as 2"),
        ((*NEWS, "--replicas", "4-1"), "rising range"),
        ((*NEWS, "--replicas", "0"), "a count"),
        ((*NEWS, "--replicas", "0-2"), "--mode knative"),
        ((*NEWS, "--mode", "knative", "--set", "timeout=601"), "--mode standard"),
        ((*NEWS, "--canary", "10"), "--mode knative"),
        ((*NEWS, "--canary", "0", "--mode", "rawdeployment"), "--mode knative"),
        ((*NEWS, "--service-account", "reader@project.iam.gserviceaccount.com"), "annotation"),
        ((*NEWS, "--service-account", ""), "such as model-reader"),
        ((*NEWS, "--set", "timout=5"), 'Did you mean "timeout"'),
        ((*NEWS, "--set", "handler.prompt={{text}}"), "template"),
        ((*NEWS, "--set", "handler.prompt=" + "a" * 5000), "4,096"),
        ((*NEWS, "--set", "device=cuda"), "--gpus 1"),
        ((*NEWS, "--set", "device=cuda:1", "--gpus", "1"), "--gpus 2"),
        ((*NEWS, "--set", "device=cpu", "--gpus", "1"), "Leave device out"),
        ((*NEWS, *TORCHSERVE, "--set", "workers=2"), "surehand pack"),
        ((*NEWS, *TORCHSERVE, "--api-key-secret", "keys"), "--runtime surehand"),
        ((*NEWS, *TORCHSERVE, "--gpus", "1", "--image", "mine:1"), "ends in -gpu"),
        (("s3://models/news.mar", *NEWS[1:], *TORCHSERVE), "model-store/"),
        (("hf://owner/model", *NEWS[1:], *TORCHSERVE), "surehand pack"),
        (("dist", *NEWS[1:]), "Upload the model"),
        (("file:///models", *NEWS[1:]), "Upload the model"),
        (("gcs://models/news", *NEWS[1:]), 'Did you mean "gs"'),
        (("S3://models/news", *NEWS[1:]), 'Did you mean "s3"'),
        (("s3:///news", *NEWS[1:]), "s3://BUCKET/FOLDER"),
        (("hf://gpt2", *NEWS[1:]), "hf://OWNER/MODEL"),
        ((*NEWS, "--revision", "v1"), "goes with a model on a hub"),
        (("hf://owner/model:v1", *NEWS[1:], "--revision", "v2"), "Leave out --revision"),
        (("hf://owner/model", *NEWS[1:], "--revision", "refs/pr/1"), "no slash"),
        (("hf://owner/model/", *NEWS[1:]), "hf://OWNER/MODEL"),
        (("hf://owner/model@main", *NEWS[1:]), "MODEL:REVISION"),
        (("modelscope://owner/model/onnx", *NEWS[1:]), "modelscope://OWNER/MODEL"),
        (("modelscope://owner/model", *NEWS[1:], *TORCHSERVE), "surehand pack"),
        (("abfss://models@account.dfs.core.windows.net/news", *NEWS[1:]), "https://ACCOUNT.blob"),
        (("wasbs://models@account.blob.core.windows.net/news", *NEWS[1:]), "https://ACCOUNT.blob"),
        (("ftp://me@example.com/news", *NEWS[1:]), 'no storage called "ftp"'),
        (("oci://example.com/News:1", *NEWS[1:]), "small letters"),
        (("oci+native://me:secret@example.com/news", *NEWS[1:]), "has a login"),
        (("s3://models/news\r", *NEWS[1:]), "hidden character"),
        (("s3://models/{{ name }}", *NEWS[1:]), "Fill in the value"),
        (("pvc://models/news.mar", *NEWS[1:]), "the folder that holds it"),
    ],
)
def test_refusals_name_the_cure(arguments, phrase):
    with pytest.raises(SetupError, match=re.escape(phrase)):
        printed(*arguments)


@pytest.mark.parametrize(
    "arguments",
    [("https://me:Hunter2@example.com/m.zip", *NEWS[1:]), (*NEWS, "--api-key-secret", "Hunter2")],
)
def test_a_secret_is_refused_without_being_shown(arguments):
    with pytest.raises(SetupError, match="Secret") as refusal:
        printed(*arguments)
    assert "Hunter2" not in str(refusal.value)


@pytest.mark.parametrize(
    ("read", "text"),
    [
        (storage_uri, "pvc://models"),
        (storage_uri, "gs://models/my news/"),
        (storage_uri, "hf://distilbert/distilgpt2:main"),
        (storage_uri, "hdfs:///models/news"),
        (storage_uri, "https://account.blob.core.windows.net/models/news"),
        (storage_uri, "oci://example.com/news@sha256:" + "a" * 64),
        (storage_uri, "oci://news@sha256:" + "a" * 64),
        (storage_uri, "oci+native://example.com/news:1"),
        (storage_uri, "oci+fetch://example.com/news:1"),
        (storage_uri, "modelscope://owner/model:v1"),
        (image_name, "localhost:5000/my_team/sure-hand:V1.0_cpu@sha256:" + "a" * 64),
        (cpu_quantity, "500m"),
        (memory_quantity, "1.5G"),
    ],
)
def test_values_as_people_write_them_pass(read, text):
    assert read(text) == text


@pytest.mark.parametrize(
    "field",
    ["storage", "name", "image", "cpu", "memory", "replicas", "api_key_secret", "service_account"],
)
@settings(max_examples=30)
@given(start=st.sampled_from(["", "s3://a/", "hf://a/", "oci://", "a", "1"]), text=awkward_text)
def test_any_value_is_refused_in_one_line_or_written_faithfully(field, start, text):
    try:
        spec = ServiceSpec(**{"storage": "s3://a", "name": "a", field: start + text})
    except SetupError as error:
        refusal = str(error)
    else:
        refusal, service = "", inference_service(spec)
        assert yaml.load(to_yaml(service), yaml.CSafeLoader) == service
    assert refusal.isprintable()


@settings(max_examples=60)
@given(awkward_text)
@example("$(HOME) costs $$5")
def test_an_option_reaches_the_command_as_it_was_typed(text):
    assignment = f"handler.prompt={text}"
    if re.search("{{|[\0\ud800-\udfff]", text):
        with pytest.raises(SetupError):
            ServiceSpec("s3://a", "a", assignments=[assignment])
    else:
        written = to_yaml(inference_service(ServiceSpec("s3://a", "a", assignments=[assignment])))
        [argument] = yaml.load(written, yaml.CSafeLoader)["spec"]["predictor"]["model"]["args"]
        assert expanded(argument) == f"--set={assignment}"


@pytest.mark.parametrize("word", TREACHEROUS)
def test_words_that_look_like_other_types_are_quoted(word):
    assert re.fullmatch(rf"---\nname: (['\"]){word}\1\n", to_yaml({"name": word}))
