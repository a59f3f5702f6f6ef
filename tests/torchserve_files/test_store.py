"""`serve`, `check` and `config` find the same archives, and agree on whose handler each has."""

import json
import tarfile

import javaproperties
import pytest
import yaml
from check.samples import ONE_WORKER, QUICK_JVM, archive, brief, check
from check.samples import config as write_config

from support.projects import ECHO, write_tree
from support.servers import at_once, describe, plain_archive, stock_torchserve


def configured(config, folder):
    keys = javaproperties.loads(config("--model-store", folder))
    return json.loads(keys["model_snapshot"])["models"]


def tarball(folder, ending, name="m"):
    path = archive(folder / f"{name}.tar.gz", yaml=ONE_WORKER)
    return path.rename(folder / f"{name}{ending}")


def plain_handler_store(folder, *flags):
    plain_archive(write_tree(folder, {"echo.py": ECHO}) / "echo.py", folder / "store", *flags)
    return folder / "store"


def test_a_handler_packed_by_the_plain_archiver_gets_batching(config, tmp_path):
    own = write_tree(tmp_path, {"own.yaml": "handler: {top: 3}"}) / "own.yaml"
    store = plain_handler_store(tmp_path, "--config-file", own)
    assert configured(config, store)["model"]["1.0"]["batchSize"] == 64
    keys = yaml.safe_load(config("--yaml", "--model-store", store))
    assert (keys["batchSize"], keys["handler"]) == (64, {"top": 3})


@pytest.mark.slow
def test_torchserve_batches_that_handler(config, tmp_path, monkeypatch):
    monkeypatch.setenv("JAVA_TOOL_OPTIONS", QUICK_JVM)
    store = plain_handler_store(tmp_path)
    with stock_torchserve(store, "model", config("--model-store", store)) as server:
        assert describe(server)["batchSize"] == 64
        texts = [[str(number)] for number in range(32)]
        assert at_once(server.predict, texts) == texts


@pytest.mark.parametrize("store", [".", "model-store", "model_store"])
@pytest.mark.parametrize("ending", [".mar", ".tar.gz", ".tgz", ".model", ""])
def test_every_command_finds_each_format_in_each_layout(config, opened, tmp_path, store, ending):
    if ending in (".mar", ""):
        path = archive(tmp_path / store / f"m{ending}", yaml=ONE_WORKER)
    else:
        path = tarball(tmp_path / store, ending)
    assert configured(config, tmp_path)["m"]["1.0"]["marName"] == path.name
    for given in (tmp_path, path):
        assert list(opened(given)) == ["m"]
        assert [each.name for each in check(given).models] == ["m"]


def test_a_tokenizer_and_a_data_set_beside_an_archive_are_not_archives(config, opened, tmp_path):
    archive(write_tree(tmp_path, {"spiece.model": "pieces"}) / "m.mar", yaml=ONE_WORKER)
    with tarfile.open(tmp_path / "samples.tgz", "w:gz") as file:
        file.addfile(tarfile.TarInfo("samples/first.txt"))
    assert list(configured(config, tmp_path)) == ["m"]
    assert list(opened(tmp_path, name="service")) == ["service"]
    assert brief(check(tmp_path)) == ["error bad-archive"]  # TorchServe tries to load a .model.
    write_config(tmp_path, "model_store=.\nload_models=m.mar")
    assert brief(check(tmp_path)) == []


def test_config_reads_the_manifests_and_yaml_that_it_always_has(config, tmp_path):
    manifest = '{"model": {"modelName": "m", "modelVersion": 1.10, "configFile": "c"}}'
    files = {"MAR-INF/MANIFEST.json": manifest, "c": "batchSize: 4".encode("utf-16")}
    archive(tmp_path / "m.mar", files=files)
    assert configured(config, tmp_path)["m"]["1.10"]["batchSize"] == 4


@pytest.mark.slow
@pytest.mark.parametrize(
    ("load_models", "expected"), [("all", {"a", "c"}), ("a.tar.gz,b.tgz,c.model", {"a", "b", "c"})]
)
def test_torchserve_loads_a_tgz_only_by_name(tmp_path, without_torch, load_models, expected):
    store = tmp_path / "store"
    for name, ending in zip("abc", (".tar.gz", ".tgz", ".model")):
        tarball(store, ending, name)
    text = f"load_models={load_models}\n"
    assert {each.name for each in check(write_config(tmp_path, text), store).models} == expected
    with stock_torchserve(store, "a", text, env=without_torch) as server:
        listed = server.http.get(f"{server.management_url}/models").json()["models"]
    assert {each["modelName"] for each in listed} == expected


def test_config_still_passes_over_a_tgz_copy_and_a_second_store(config, tmp_path):
    archive(tmp_path / "m.mar", yaml=ONE_WORKER)
    tarball(tmp_path, ".tgz")
    tarball(tmp_path / "model_store", ".tar.gz", "other")
    models = configured(config, tmp_path)
    assert (list(models), models["m"]["1.0"]["marName"]) == (["m"], "m.mar")
