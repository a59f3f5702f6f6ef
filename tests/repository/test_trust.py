"""A folder from the Hub cannot vouch for its own code, whether surehand or KServe fetched it."""

import io
import json
import pickle
import zipfile

import pytest

from support.cluster.manifests import document
from support.projects import ECHO, assert_plain_error, write_tree
from support.servers import serve, surehand
from surehand.core.errors import SetupError
from surehand.repository.model_repository import ModelRepository, RepositoryOptions
from surehand.repository.sources import open_source

ID = "acme/news"
TRUST = "handler.trust_remote_code=true"
VOUCHING = {"model-config.yaml": "handler: {trust_remote_code: true}\nsurehand: {timeout: 7}"}
MODEL = {
    "config.json": json.dumps({"architectures": ["BertForSequenceClassification"]}),
    "model.safetensors": "",
}


def zipped(name):
    with zipfile.ZipFile(content := io.BytesIO(), "w") as archive:
        archive.writestr(name, "")
    return content.getvalue()


RUNS_CODE = {
    "model.joblib": {"model.joblib": pickle.dumps(None)},
    "model_head.pkl": {**MODEL, "modules.json": "[]", "model_head.pkl": pickle.dumps(None)},
    "model.pt": {"model.pt": zipped("model/constants.pkl")},
    "model.h5": {"model.h5": ""},
    "craft_mlt_25k.pth": {"craft_mlt_25k.pth": ""},
}


@pytest.fixture(params=["by id", "mounted"])
def from_hub(request, hub, tmp_path):
    """Returns the source that `serve` makes of a repository's files."""

    def from_hub(files, *assignments):
        if request.param == "by id":
            hub.push(ID, files)
            options = RepositoryOptions(ID, assignments=assignments)
        else:
            folder = str(write_tree(tmp_path / "mounted", files))
            options = RepositoryOptions(folder, assignments=assignments, untrusted=True)
        (source,) = ModelRepository(options, tmp_path).open_all().values()
        return source

    return from_hub


@pytest.mark.parametrize(
    "option",
    ["trust_remote_code: true", "parameters: {generate_kwargs: {trust_remote_code: true}}"],
)
def test_its_yaml_gives_no_trust(from_hub, option):
    assert from_hub(MODEL | {"model-config.yaml": f"handler: {{{option}}}"}).config.options == {}


def test_only_a_mounted_folders_yaml_gives_settings(from_hub, request, caplog):
    is_mounted = request.node.callspec.params["from_hub"] == "mounted"
    assert from_hub(MODEL | VOUCHING).config.chosen == ({"timeout": 7} if is_mounted else {})
    assert ("Not using trust_remote_code" in caplog.text) == is_mounted


def test_its_adapter_cannot_name_a_local_base(from_hub, tmp_path):
    private = write_tree(tmp_path / "private", MODEL)
    config = {"peft_type": "LORA", "base_model_name_or_path": str(private)}
    with pytest.raises(SetupError, match="was not found"):
        from_hub({"adapter_config.json": json.dumps(config), "adapter_model.safetensors": ""})


def test_its_handler_is_not_run(from_hub):
    assert from_hub(MODEL | {"handler.py": ECHO}).handler.class_name == "TextClassifier"


@pytest.mark.parametrize("name", ["handler.py", "MAR-INF/MANIFEST.json"])
def test_a_repository_of_code_is_refused(from_hub, name):
    with pytest.raises(SetupError, match="runs no handler or archive from the Hub"):
        from_hub({name: ECHO})


@pytest.mark.parametrize("name", RUNS_CODE)
def test_a_file_that_can_run_code_is_refused(from_hub, name):
    with pytest.raises(SetupError, match=f'"{name}" could run any code.*--set {TRUST}'):
        from_hub(RUNS_CODE[name] | VOUCHING)


def test_a_mounted_folder_cannot_bring_compiled_kernels(tmp_path):
    folder = write_tree(tmp_path / "mounted", MODEL | {"surehand-prepared/1/kernels.bin": ""})
    with pytest.raises(SetupError, match='"surehand-prepared" could run any code'):
        open_source(str(folder), None, None, [], tmp_path, untrusted=True)


def test_the_operator_can_trust_it(from_hub):
    assert from_hub(RUNS_CODE["model.pt"], TRUST).handler.class_name == "TorchModule"


def test_a_local_folder_is_trusted(opened, tmp_path):
    source = opened(write_tree(tmp_path / "news", RUNS_CODE["model.pt"] | VOUCHING))["news"]
    assert source.config.options == {"trust_remote_code": True}


def test_a_base_from_the_hub_cannot_pass_off_a_pickle_as_its_weights(hub, opened, tmp_path):
    index = json.dumps({"weight_map": {"a": "model_head.pkl"}})
    files = {"model.safetensors.index.json": index, "model_head.pkl": pickle.dumps(None)}
    hub.push(ID, {"config.json": MODEL["config.json"], **files})
    config = json.dumps({"peft_type": "LORA", "base_model_name_or_path": ID})
    files = {"adapter_config.json": config, "adapter_model.safetensors": ""}
    source = opened(write_tree(tmp_path / "news", files))["news"]
    assert source.handler.class_name == "TextClassifier"


@pytest.mark.parametrize(
    "code",
    [
        "import surehand\nclass Mine(surehand.TorchModule): ...",
        "from surehand import *\nclass Mine(TorchModule): ...",
    ],
)
def test_a_subclass_needs_trust_too_which_its_own_yaml_can_give(hub, code, tmp_path):
    hub.push(ID, RUNS_CODE["model.pt"] | VOUCHING)
    project = str(write_tree(tmp_path / "mine", {"handler.py": code}))
    with pytest.raises(SetupError, match="could run any code"):
        open_source(project, ID, None, [], tmp_path)
    write_tree(tmp_path / "mine", VOUCHING)
    assert (open_source(project, ID, None, [], tmp_path).model_dir / "model.pt").is_file()


def arguments_for(storage, *flags):
    service = document(storage, "--name", "news", *flags)
    return service["spec"]["predictor"]["model"].get("args", [])


@pytest.mark.parametrize("storage", ["hf://acme/news", "modelscope://acme/news"])
def test_the_pod_of_a_hub_model_runs_no_handler_of_its_own(storage, tmp_path):
    code = f"open({str(tmp_path / 'ran')!r}, 'w').close()\nraise SystemExit"
    folder = write_tree(tmp_path / "models", {"handler.py": code, **VOUCHING})
    result = surehand("serve", folder, "--port", "0", *arguments_for(storage))
    assert not (tmp_path / "ran").exists()
    assert_plain_error(result, "runs no handler")


def test_the_pod_runs_it_if_the_operator_asks(tmp_path):
    assert arguments_for("s3://models/news") == []
    folder = write_tree(tmp_path / "models", {"handler.py": ECHO})
    with serve(folder, *arguments_for("hf://acme/news", "--set", TRUST)) as server:
        assert server.predict(["a"]) == ["a"]
