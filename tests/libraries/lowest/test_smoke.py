"""Each command and library once, on the lowest versions that pyproject.toml declares."""

import asyncio
import io
import re
import sys
from importlib import metadata

import numpy as np
import pytest
from kserve import InferenceGRPCClient, InferInput, InferRequest
from packaging.version import Version

from support.huggingface_models import TEXTS, close_to, pipeline, text_model
from support.servers import REPO, pack, serve, surehand
from support.stepping import ONNX_SIZES, Steps, alone, load
from support.tabular_models import ROWS, sklearn_answers, sklearn_model
from surehand import KerasModel, SklearnModel, TextClassifier
from surehand.models.audio import read_audio
from surehand.repository.hub import download
from surehand.testing import Client

DISTILBERT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"


def test_this_environment_has_the_lowest_versions():
    declared = (REPO / "pyproject.toml").read_text()
    assert f'requires-python = ">={sys.version_info.major}.{sys.version_info.minor},' in declared
    bounds = dict(re.findall(r'"([\w-]+)>=([\d.]+)', declared))
    # The build uses the first, and the others have suites of their own.
    for name in ("hatchling", "easyocr", "sentence-transformers", "simpletransformers"):
        del bounds[name]
    for name in ("kserve-storage", "lightgbm", "peft", "xgboost"):
        del bounds[name]
    installed = {name: Version(Version(metadata.version(name)).base_version) for name in bounds}
    assert installed == {name: Version(bound) for name, bound in bounds.items()}


@pytest.fixture(scope="module")
def folder():
    return text_model("BertForSequenceClassification")


@pytest.fixture(scope="module")
def expected(folder):
    return close_to(pipeline("text-classification", folder)(TEXTS))


@pytest.fixture(scope="module")
def archive(folder, tmp_path_factory):
    return pack(folder, tmp_path_factory.mktemp("out"))


@pytest.fixture(scope="module")
def server(archive):
    with serve(archive) as server:
        yield server


def test_http(server, expected):
    assert server.predict(TEXTS) == expected
    assert server.post("/predictions/{}", files={"data": TEXTS[0]}).json() == expected[0]
    assert server.v1([None]).status_code == 400
    assert server.metric("loads_total", outcome="ok") == 1


def test_grpc(server, expected):
    texts = InferInput("text", [len(TEXTS)], "BYTES")
    texts.set_data_from_numpy(np.array(TEXTS, object))

    async def infer():
        async with InferenceGRPCClient(server.grpc_address) as client:
            return await client.infer(InferRequest(server.name, [texts]))

    scores = asyncio.run(infer()).get_output_by_name("score").as_numpy()
    assert scores.tolist() == [each["score"] for each in expected]


def test_check_passes_what_pack_wrote_and_finds_a_mistake(archive, tmp_path):
    result = surehand("check", archive.parents[1])
    assert result.returncode == 0, result.stdout
    (tmp_path / "config.properties").write_text("NUM_WORKERS=2\n")
    result = surehand("check", tmp_path / "config.properties")
    assert "NUM_WORKERS" in result.stdout
    assert "Traceback" not in result.stdout


@pytest.mark.parametrize("command", ["new", "serve", "pack", "tune", "check", "config", "manifest"])
def test_help(command):
    result = surehand(command, "--help")
    assert (result.returncode, "Usage:" in result.stdout) == (0, True), result.stdout


@pytest.mark.parametrize(
    ("runtime", "precision"), [("eager", "native"), ("onnx", "float32"), ("onnx", "int8")]
)
def test_a_real_model_keeps_its_answers(runtime, precision, caplog):
    """ONNX Runtime 1.20 is right on a tiny BERT, and 25% off on this model."""
    model, texts = download(DISTILBERT), ["A warm and very funny film.", "Dull."]
    client = Client(TextClassifier, model, runtime=runtime, precision=precision)
    answers, wanted = client.predict(texts), pipeline("text-classification", model)(texts)
    assert "float32" not in caplog.text
    assert answers == [pytest.approx(each, abs=0.01) for each in wanted]


@pytest.mark.parametrize("architecture", ONNX_SIZES)
def test_a_generator_decodes_in_onnx_runtime(architecture, caplog):
    caplog.set_level("INFO", "surehand")
    steps = Steps(load(architecture, sizes=ONNX_SIZES[architecture], settings={}))
    assert "Decoding in ONNX Runtime" in caplog.text
    items = [steps.start(text, max_new_tokens=9) for text in TEXTS]
    steps.finish()
    assert [e.tokens for e in items] == [alone(steps.handler, e, max_new_tokens=9) for e in TEXTS]


def test_keras(tmp_path, monkeypatch):
    monkeypatch.setenv("KERAS_BACKEND", "torch")
    import keras

    model = keras.Sequential([keras.Input([3]), keras.layers.Dense(2)])
    model.save(tmp_path / "model.keras")
    rows = [[1.0, 2.0, 3.0], [0.0, -1.0, 0.5]]
    assert Client(KerasModel, tmp_path).predict(rows) == close_to(model.predict(np.array(rows)))


@pytest.mark.parametrize("kind", ["WAV", "FLAC", "OGG", "MP3"])
def test_a_sound_is_read_and_resampled(kind):
    import soundfile

    file = io.BytesIO()
    soundfile.write(file, np.sin(np.arange(44_100) / 9) / 2, 44_100, format=kind)
    samples = read_audio(file.getvalue(), 16_000, 60)
    assert (len(samples), samples.std()) == pytest.approx((16_000, 0.35), rel=0.05)


def test_a_scikit_learn_model(tmp_path):
    folder = sklearn_model(tmp_path)
    assert Client(SklearnModel, folder).predict(ROWS) == close_to(sklearn_answers(folder, ROWS))
