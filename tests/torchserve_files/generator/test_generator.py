import json
import shutil
import zipfile

import javaproperties
import pytest
import yaml
from hypothesis import example, given
from hypothesis import strategies as st
from typer.testing import CliRunner

from support.projects import ECHO, assert_plain_error, write_tree
from support.servers import surehand
from support.strategies import json_values
from surehand.cli.main import app
from surehand.core.errors import SetupError
from surehand.core.model_config import parse_model_config
from surehand.packaging.pack import PackOptions, pack_model
from surehand.repository.sources import open_source
from surehand.torchserve_files.archive import open_archive
from surehand.torchserve_files.generator.model_keys import (
    model_config_text,
    with_torchserve_keys,
    without_derived_keys,
)
from surehand.torchserve_files.generator.profiles import Profile, find_target, parse_size
from surehand.torchserve_files.generator.properties import properties_text
from surehand.torchserve_files.generator.snapshot import snapshot_model_of


def models(text):
    return json.loads(javaproperties.loads(text)["model_snapshot"])["models"]


def entry(text):
    (versions,) = models(text).values()
    return versions["1.0"]


@pytest.mark.parametrize(
    ("flags", "own", "workers"),
    [
        ("", None, 1),
        ("--gpus 3", None, 3),
        ("--gpus 3 --profile latency", None, 3),
        ("--gpus 3", "deviceType: cpu", 1),
        ("--gpus 3", "surehand: {device: cpu}", 1),
        ("--gpus 4", "deviceIds: [1, 2]", 2),
        ("--gpus 4", "torchrun: {nproc-per-node: 2}", 2),
        ("--profile throughput --cores 9", None, 4),
        ("--profile throughput --cores 1", None, 1),
        ("--profile throughput --cores 9 --model-size 3GB", None, 2),
        ("--profile throughput --memory 1Gi", None, 1),
        ("--profile throughput --cores 9", "maxWorkers: 3", 3),
        ("--profile throughput", "minWorkers: 3", 3),
        ("--profile throughput", "minWorkers: 0", 1),
        ("--profile latency", "surehand: {workers: 6}", 6),
        ("--profile latency", "{minWorkers: 2, surehand: {workers: auto}}", 2),
    ],
)
def test_workers_fit_the_machine_unless_the_archive_says(config, stock, flags, own, workers):
    stated = entry(config("--model-store", stock(yaml=own), *flags.split()))
    assert stated["minWorkers"] == stated["maxWorkers"] == workers


def test_models_share_the_cores_and_the_comment_says_what_to_export(config, stock):
    stock("a")
    text = config("--model-store", stock("b"), "--profile", "throughput", "--cores", "8")
    assert [each["1.0"]["minWorkers"] for each in models(text).values()] == [2, 2]
    assert "OMP_NUM_THREADS=2\n" in text
    assert "OMP_NUM_THREADS=4\n" in config("--model-store", stock("b"), "--cores", "8")


@pytest.mark.parametrize("profile", [each.value for each in Profile])
def test_a_classic_handler_gets_a_batch_only_if_it_asked(config, stock, profile):
    stock("silent", "device: cpu\nhandler: its own")
    store = stock("asked", "\ufeffbatchSize: 4\r\nmaxBatchDelay: 70\r\n")
    text = config("--model-store", store, "--profile", profile, "--gpus", int(profile == "gpu"))
    silent, asked = (models(text)[name]["1.0"] for name in ("silent", "asked"))
    assert (silent["batchSize"], asked["batchSize"], asked["maxBatchDelay"]) == (1, 4, 70)
    assert javaproperties.loads(text)["decode_input_request"] == "true"


def test_names_are_the_manifests_and_the_highest_version_is_the_default(config, stock):
    stock("news", file="é x=1.mar", version="1.9", runtime="LSP")
    store = write_tree(
        stock("news", file="b.mar", version="1.10"), {"notes/a.txt": "", ".x.mar": ""}
    )
    versions = models(config("--model-store", store))["news"]
    assert {
        version: (each["marName"], each["defaultVersion"]) for version, each in versions.items()
    } == {
        "1.9": ("é x=1.mar", False),
        "1.10": ("b.mar", True),
    }
    assert versions["1.9"]["runtimeType"] == "LSP"


def test_limits_follow_memory_and_size_unless_they_were_set(config, stock):
    def limit(own):
        text = config("--model-store", stock(yaml=own), "--memory", "800MB")
        return int(javaproperties.loads(text)["max_request_size"])

    assert 50e6 < limit(None) < 60e6
    assert limit("surehand: {max_body_bytes: 300MB}") > 300e6
    large = config("--model-store", stock(), "--model-size", "20GB")
    assert entry(large)["startupTimeout"] > 2000
    assert "# Warning: TorchServe and 1 worker may need 41.0 GB" in large


@pytest.mark.parametrize(
    ("host", "is_off"),
    [("127.0.0.2", True), ("LocalHost", True), ("0.0.0.0", False), ("a.b", False)],
)
def test_tokens_are_on_off_loopback_and_management_stays(config, stock, host, is_off):
    keys = javaproperties.loads(config("--model-store", stock(), "--host", host))
    assert keys["disable_token_authorization"] == json.dumps(is_off)
    assert keys["inference_address"] == f"http://{host}:8080"
    assert keys["management_address"] == "http://127.0.0.1:8081"


def test_kserves_wrapper_can_read_its_profile_a_line_at_a_time(config, stock):
    lines = config("--model-store", stock(file="a=#!.mar"), "--profile", "kserve").splitlines()
    keys = dict(line.split("=", 1) for line in lines if line and not line.startswith("#"))
    assert list(json.loads(keys["model_snapshot"])["models"]) == ["classic"]
    assert keys["inference_address"] == "http://127.0.0.1:8085"
    assert not any(value.endswith(("8080", "8081")) for value in keys.values())
    assert keys["model_store"] == "/mnt/models/model-store"
    assert keys["disable_token_authorization"] == "true"
    assert not {"service_envelope", "enable_envvars_config"} & set(keys)


def test_a_profile_replaces_what_pack_derived_and_not_what_was_set(config, tmp_path, monkeypatch):
    """The person's delay is the very one that pack would have chosen."""
    write_tree(tmp_path, {"code/echo.py": ECHO, "code/model-config.yaml": "maxBatchDelay: 5"})
    monkeypatch.setattr("surehand.torchserve_files.generator.profiles.usable_cores", lambda: 4)
    monkeypatch.setattr("surehand.torchserve_files.generator.profiles.usable_memory", lambda: 2**34)
    monkeypatch.setattr("surehand.core.devices.selection.count_gpus", lambda: 0)
    source = open_source(str(tmp_path / "code/echo.py"), None, None, [], tmp_path)
    first = PackOptions("a", tmp_path / "out", trial=False, profile=Profile.throughput)
    pack_model(source, first, print)
    with zipfile.ZipFile(first.archive) as archive:
        inside = yaml.safe_load(archive.read("model-config.yaml"))
    assert inside["minWorkers"] == entry(first.properties.read_text())["minWorkers"] == 2
    stated = entry(config("--model-store", first.out, "--profile", "latency"))
    assert (stated["minWorkers"], stated["maxBatchDelay"]) == (1, 5)
    pack_model(source, PackOptions("b", first.out, trial=False), print)
    assert set(models(first.properties.read_text())) == {"a", "b"}
    assert "The throughput profile" in first.properties.read_text()


def test_packs_own_config_takes_no_gpu_away(packed):
    assert "number_of_gpu" not in (packed.parents[1] / "config/config.properties").read_text()


def test_derived_keys_are_told_from_edits_with_or_without_a_list_of_them():
    def own(text):
        return without_derived_keys(parse_model_config(text.encode(), "f")).torchserve

    written = model_config_text(with_torchserve_keys(parse_model_config(b"useVenv: true", "f")))
    assert own(written) == {"useVenv": True}
    assert own(written.replace("\nbatchSize: 64", "\nbatchSize: 3"))["batchSize"] == 3
    unlisted = "{minWorkers: 1, maxBatchDelay: 5, responseTimeout: 910, batchSize: 3}"
    assert own(unlisted) == {"batchSize": 3}


def test_the_yaml_for_an_archive_keeps_its_own_keys(config, stock):
    text = config("--yaml", "--model-store", stock(yaml="{useVenv: true, handler: {a: 1}}"))
    keys = yaml.safe_load(text)
    assert (keys["batchSize"], keys["useVenv"], keys["handler"]) == (1, True, {"a": 1})


@pytest.mark.parametrize(
    ("archive", "flags", "said"),
    [
        ({"yaml": "# nothing"}, [], "TorchServe will not start"),
        ({"yaml": "a: ["}, [], "not valid YAML"),
        ({"yaml": "batchSize: many"}, [], '"classic.mar": model-config.yaml: batchSize must be'),
        ({"name": "a\nb=c", "file": "a.mar"}, [], "no usable name"),
        ({"file": "a..mar"}, [], "rename it"),
        ({"version": "$$HOME$$"}, [], "no usable name and version"),
        ({"file": "a.v2.mar"}, ["--profile", "kserve"], "no other dot"),
        ({}, ["--host", "a\nb=c"], "cannot listen"),
        ({}, ["--host", "::"], "IPv4"),
        ({}, ["--host", "0.0.0.0", "--profile", "kserve"], "Leave out --host"),
        ({}, ["--profile", "gpu"], "contradicts"),
        ({}, ["--memory", "16"], "with a unit"),
    ],
)
def test_refusals_name_the_cause(config, stock, archive, flags, said):
    with pytest.raises(SetupError, match=said):
        config("--model-store", stock(**archive), *flags)


def test_a_store_that_cannot_start_is_refused(config, stock, tmp_path):
    assert_plain_error(surehand("config", "--model-store", tmp_path), "not a folder of archives")
    store = stock()
    shutil.copy(store / "classic.mar", store / "copy.mar")
    with pytest.raises(SetupError, match="both hold classic"):
        config("--model-store", store)
    (store / "a.tar.gz").write_bytes(b"\x1f\x8b")
    with pytest.raises(SetupError, match=r"not a whole \.tar\.gz archive"):
        config("--model-store", store)


KEYS = st.sampled_from(
    ["minWorkers", "maxWorkers", "batchSize", "deviceIds", "torchrun", "surehand"]
)


@example("2", {"minWorkers": 3, "maxWorkers": 2, "batchSize": 0})
@given(json_values, st.dictionaries(KEYS, json_values | st.integers(-1, 9), max_size=3))
def test_any_archive_gives_a_config_that_java_reads_back_or_an_error(
    tmp_path_factory, version, own
):
    path = tmp_path_factory.getbasetemp() / "any.mar"
    for version_given, keys in ((version, {}), ("1", own)):
        model = {"modelName": "m", "modelVersion": version_given, "configFile": "c"}
        with zipfile.ZipFile(path, "w") as archive:
            archive.writestr("MAR-INF/MANIFEST.json", json.dumps({"model": model}))
            archive.writestr("c", json.dumps(keys))
        try:
            served = snapshot_model_of(open_archive(path))
            text = properties_text([served], target=find_target(Profile.gpu, gpus=2))
        except SetupError:
            is_valid = isinstance(version_given, str) and version_given.isalnum()
            is_valid &= all(type(each) is int and 0 <= each <= 9 for each in keys.values())
            assert not is_valid or "surehand" in keys
            continue
        stated = models(text)["m"][served.version]
        assert 1 <= stated["minWorkers"] <= stated["maxWorkers"]
        assert stated["batchSize"] >= 1


@given(st.text("0123456789. kKGiBb-e", max_size=8))
@example("1k")
@example("0.0001k")
def test_any_size_is_positive_or_refused(text):
    try:
        amount = parse_size(text, "--memory")
    except SetupError as error:
        assert "--memory must be a size" in str(error)  # noqa: PT017
    else:
        assert amount > 0


def test_sizes_have_both_kinds_of_unit():
    assert [parse_size(text, "") for text in ("2Gi", "1.5 gb")] == [2**31, 1_500_000_000]


def test_a_queue_that_the_archive_beats_gets_a_warning(packed, stock):
    def warnings(store, profile):
        flags = ["--profile", profile, "--gpus", "0", "--memory", "16GB"]
        result = CliRunner().invoke(app, ["config", "--model-store", str(store), *flags])
        assert result.exit_code == 0
        return result.stderr

    assert "jobQueueSize 1024" in warnings(packed.parent, "latency")
    assert "pack --profile latency" in warnings(packed.parent, "latency")
    assert (
        warnings(packed.parent, "cpu") == warnings(stock(yaml="jobQueueSize: 7"), "latency") == ""
    )
