"""Models by their Hub id, fetched by the real huggingface_hub."""

import json
import os
import shutil
import zipfile
from pathlib import Path
from tempfile import mkdtemp

import huggingface_hub
import pytest

from support.hub import TOKEN
from support.mounts import with_read_only, with_small_disk
from support.projects import ECHO, assert_plain_error, write_tree
from support.servers import pack, surehand
from surehand import TextClassifier
from surehand.core.errors import SetupError
from surehand.repository.model_repository import ModelRepository, RepositoryOptions
from surehand.repository.sources import open_source
from surehand.testing import Client

ID = "acme/news"
CONFIG = json.dumps({"architectures": ["BertForSequenceClassification"]})
MODEL = {"config.json": CONFIG, "model.safetensors": "first"}


@pytest.fixture
def handler(tmp_path):
    return write_tree(tmp_path / "code", {"echo.py": ECHO}) / "echo.py"


@pytest.fixture
def fetched(handler, tmp_path):
    """Returns the contents of the folder that `load` would get for an id."""

    def fetched(text=ID, **keywords):
        scratch = Path(mkdtemp(dir=tmp_path))
        folder = open_source(str(handler), text, None, [], scratch, **keywords).model_dir
        files = (path for path in folder.rglob("*") if path.is_file())
        return {str(path.relative_to(folder)): path.read_text() for path in files}

    return fetched


def named(names):
    return {name: name for name in names.split()}


@pytest.mark.parametrize(
    ("wanted", "others"),
    [
        (
            "config.json model.safetensors 2_Dense/config.json 2_Dense/pytorch_model.bin",
            "pytorch_model.bin tf_model.h5 onnx/model.onnx README.md",
        ),
        (
            "config.json model.safetensors qwen.tiktoken vocab[1].bpe",
            "consolidated.safetensors model.fp16.safetensors checkpoint-5/model.safetensors",
        ),
        ("model.keras", "model.h5"),
        ("traced.pt exported.pt2", "optimizer.pt"),
    ],
)
def test_what_the_library_reads_is_fetched_and_no_more(hub, fetched, wanted, others):
    hub.push(ID, named(f"{wanted} {others}"))
    assert fetched() == named(wanted)
    assert sorted(hub.sent) == sorted(wanted.split())


def test_other_files_in_the_cache_are_not_served(hub, fetched):
    hub.push(ID, MODEL | named("pytorch_model.bin model.onnx"))
    huggingface_hub.snapshot_download(ID)
    assert fetched() == MODEL
    hub.stop()
    assert fetched() == MODEL


@pytest.mark.parametrize("revision", [None, "refs/pr/1", "commit"])
def test_a_cached_model_needs_no_hub(hub, fetched, revision):
    commit = hub.push(ID, MODEL, revision or "main")
    revision = commit if revision == "commit" else revision
    fetched(revision=revision)
    hub.failing["api"] = 500
    assert fetched(revision=revision) == MODEL
    hub.stop()
    assert fetched(revision=revision) == MODEL


def test_the_library_finds_the_model_offline_too(hub, fetched):
    hub.push(ID, MODEL)
    fetched()
    assert Path(huggingface_hub.try_to_load_from_cache(ID, "config.json")).read_text() == CONFIG


def test_a_download_that_was_cut_short_never_passes_for_the_model(hub, fetched):
    hub.push(ID, MODEL)
    fetched()
    commit = hub.push(ID, MODEL | named("sentence_bert_config.json"))
    hub.failing["sentence_bert_config.json"] = 400
    with pytest.raises(SetupError, match=r"Cannot download acme/news .*Bad"):
        fetched()
    hub.stop()
    assert fetched() == MODEL
    with pytest.raises(SetupError, match="Cannot download"):
        fetched(revision=commit)


def test_offline_mode(hub, handler, tmp_path):
    commit = hub.push(ID, MODEL)
    flags = (handler, "--model-dir", ID, "--name", "news", "--out", tmp_path / "out", "--no-trial")
    offline = {"HF_HUB_OFFLINE": "1"}
    assert_plain_error(surehand("pack", *flags, env=offline), "HF_HUB_OFFLINE is set")
    huggingface_hub.snapshot_download(ID)
    assert f"Recording {ID} at commit {commit}." in surehand("pack", *flags, env=offline).stdout


@pytest.mark.parametrize(
    ("text", "revision"),
    [(ID, "v1"), (f"hf://{ID}", "v1"), (f"hf://{ID}:v1", None), (f"HF://{ID}@v1", "v1")],
)
def test_a_revision(hub, fetched, text, revision):
    hub.push(ID, MODEL, "v1")
    hub.push(ID, MODEL | {"model.safetensors": "second"})
    assert fetched(text, revision=revision) == MODEL


def test_a_uri_is_named_after_its_model_even_beside_a_folder(hub, opened, tmp_path, monkeypatch):
    hub.push(ID, MODEL, "v1")
    monkeypatch.chdir(write_tree(tmp_path, {"acme/notes.txt": ""}))
    assert list(opened(f"hf://{ID}:v1")) == ["news"]


@pytest.mark.parametrize(
    ("text", "revision", "said"),
    [
        (ID, "v9", 'acme/news has no branch, tag or commit called "v9"'),
        (ID, "../../x", "is not a revision"),
        (ID, "", "is not a revision"),
        (f"hf://{ID}:v1", "v2", "names a revision already"),
        (f"hf://{ID}/config.json", None, "Write hf://OWNER/MODEL"),
        (".", "v1", "--revision goes with a Hugging Face id, and . is not one"),
        ("https://me:pw@localhost/a.zip?sig=1", "v1", "and a URL is not one"),
    ],
)
def test_a_wrong_revision(hub, fetched, text, revision, said):
    hub.push(ID, MODEL)
    fetched()
    with pytest.raises(SetupError, match=said):
        fetched(text, revision=revision)


def test_pack_records_the_commit_and_keeps_it_when_repacking(hub, handler, tmp_path):
    commit = hub.push(ID, MODEL, "v1")
    hub.push(ID, MODEL | {"model.safetensors": "second"})
    first = pack(handler, tmp_path / "a", "--model-dir", ID, "--revision", "v1", "--no-trial")
    for path in (first, pack(first, tmp_path / "b", "--no-trial")):
        with zipfile.ZipFile(path) as archive:
            record = json.loads(archive.read("surehand.json"))
            assert (record["format"], record["hub_commits"]) == (1, {ID: commit})
            assert archive.read("model/model.safetensors") == b"first"


@pytest.mark.parametrize("command", ["serve", "tune"])
def test_each_command_asks_for_the_revision(hub, tmp_path, command):
    hub.push(ID, MODEL)
    write_tree(tmp_path, {"texts.txt": "a\nb\n"})
    flags = {"serve": "--port 0", "tune": "--samples texts.txt --out tuned.yaml"}[command]
    result = surehand(command, ID, "--revision", "v9", *flags.split(), cwd=tmp_path)
    assert_plain_error(result, 'no branch, tag or commit called "v9"')


@pytest.mark.parametrize(
    ("access", "said"), [("gated", "is gated.*HF_TOKEN"), ("private", "is private, set HF_TOKEN")]
)
def test_a_model_that_needs_a_token(hub, fetched, monkeypatch, access, said):
    hub.push(ID, MODEL, access=access)
    with pytest.raises(SetupError, match=said):
        fetched()
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    assert fetched() == MODEL


def test_a_hub_that_fails_or_cannot_be_reached(hub, fetched):
    with pytest.raises(SetupError, match=r"no file or folder at acme/news\. .* has no model"):
        fetched()
    hub.failing["api"] = 500
    with pytest.raises(SetupError, match=r"500.*Try again later"):
        fetched()
    hub.stop()
    with pytest.raises(SetupError, match=f"from {hub.url} .*refused.*Check the connection"):
        fetched()


def test_a_cache_that_cannot_be_written(hub, fetched):
    hub.push(ID, MODEL)
    Path(os.environ["HF_HOME"]).touch()
    with pytest.raises(SetupError, match=r"Not a directory\. Point HF_HOME at a folder"):
        fetched()


def test_a_read_only_cache_that_the_library_filled(hub, handler, tmp_path):
    hub.push(ID, MODEL | named("LICENSE"))
    huggingface_hub.snapshot_download(ID, allow_patterns=list(MODEL))
    command = with_read_only(os.environ["HF_HOME"])
    path = pack(handler, tmp_path / "out", "--model-dir", ID, "--no-trial", command=command)
    with zipfile.ZipFile(path) as archive:
        assert archive.read("model/model.safetensors") == b"first"


def test_a_full_disk(hub):
    hub.push(ID, MODEL | {"model.safetensors": bytes(2_000_000)})
    home = Path(os.environ["HF_HOME"])
    home.mkdir()
    result = surehand("serve", ID, "--port", "0", command=with_small_disk(home, 1))
    assert_plain_error(result, "is full", "HF_HOME")


def test_weights_for_another_runtime_are_named_and_not_fetched(hub, opened):
    hub.push(ID, {"config.json": CONFIG, **named("news-Q4_K_M.gguf news-Q8_0.gguf")})
    with pytest.raises(SetupError, match="only for GGUF"):
        opened(ID)
    assert hub.sent == ["config.json"]


def test_a_file_that_the_handler_asks_for_is_fetched_too(hub, opened):
    hub.push(ID, MODEL | named("onnx/model.onnx onnx/model_int8.onnx onnx/model_int8.onnx_data"))
    for _ in ("online", "offline"):
        (source,) = opened(ID, "handler.file=model_int8.onnx").values()
        found = {path.name for path in source.model_dir.glob("onnx/*")}
        assert found == {"model_int8.onnx", "model_int8.onnx_data"}
        hub.failing["api"] = 500


def adapter(base, **settings):
    config = {"peft_type": "LORA", "base_model_name_or_path": base, **settings}
    return {"adapter_config.json": json.dumps(config), "adapter_model.safetensors": "tuned"}


def test_an_adapter_gets_its_base_at_the_revision_that_it_names(hub, opened, fetched, tmp_path):
    base = hub.push("acme/base", MODEL | {"model-config.yaml": "handler: {top_k: 1}"}, "v1")
    files = adapter("acme/base", revision="v1")
    commit = hub.push(ID, files)
    assert fetched() == fetched(str(write_tree(tmp_path / "local", files))) == MODEL | files
    source = opened(ID)["news"]
    assert source.hub_commits == {ID: commit, "acme/base": base}
    assert (source.handler.class_name, source.config.options) == ("TextClassifier", {})


def test_a_base_that_cannot_be_fetched_stops_only_a_ready_made_handler(hub, opened, fetched):
    hub.push("acme/base", MODEL, access="gated")
    hub.push(ID, adapter("acme/base"))
    with pytest.raises(SetupError, match=r"needs its base model\. acme/base is gated"):
        opened(ID)
    assert fetched() == adapter("acme/base")


def test_a_base_with_its_own_adapter_stops_only_a_ready_made_handler(hub, opened, fetched):
    hub.push("acme/base", MODEL | adapter("acme/other"))
    hub.push(ID, adapter("acme/base"))
    with pytest.raises(SetupError, match="an adapter of its own"):
        opened(ID)
    assert fetched() == adapter("acme/base")


def test_an_adapters_own_folder_is_watched(hub, tmp_path):
    hub.push("acme/base", MODEL)
    folder = write_tree(tmp_path / "local", adapter("acme/base"))
    repository = ModelRepository(RepositoryOptions(str(folder), watch=True), tmp_path)
    (source,) = repository.open_all().values()
    before = repository.fingerprint()
    shutil.rmtree(source.scratch)  # As the server does once it has replaced this version.
    assert repository.fingerprint() == before
    (folder / "adapter_model.safetensors").write_text("tuned again")
    assert repository.fingerprint() != before


@pytest.mark.slow
def test_a_real_model_at_its_commit(opened):
    model_id = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    commit = huggingface_hub.model_info(model_id).sha
    (source,) = opened(f"hf://{model_id}:{commit}").values()
    assert source.hub_commits == {model_id: commit}
    assert not (source.model_dir / "README.md").exists()
    (answer,) = Client(TextClassifier, source.model_dir).predict(["A warm and funny film."])
    assert answer["label"] == "POSITIVE"
