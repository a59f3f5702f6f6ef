"""`KerasModel`, compared with Keras's own answers."""

import io
import os
import shutil
import subprocess
import sys
import zipfile

import keras
import numpy as np
import pytest
from keras import layers
from PIL import Image

from support.items import b64, bad_images, noise, refusal, saved
from support.pictures import ENCODINGS, GREY
from support.precisions import client_in
from support.servers import REPO, pack, serve
from surehand import KerasModel, place
from surehand.core.engine.discovery import HandlerFile
from surehand.models import catalog
from surehand.models.catalog import recognise_keras
from surehand.testing import Client, RequestError, SetupError

IMAGES = [
    saved(noise(16, 12)),
    saved(noise(50, 31), "JPEG"),
    saved(noise(7, 40).convert("L")),
    saved(noise(20, 20).convert("RGBA")),
    saved(noise(20, 20).convert("P"), "GIF"),
]


@pytest.fixture(scope="module")
def client(classifier_dir):
    return Client(KerasModel, classifier_dir, device="cpu")


def client_for(model, folder, **options):
    model.save(folder / "model.keras")
    return Client(KerasModel, folder, options=options)


def two_towers(as_dict):
    ids, extra = keras.Input((None,), dtype="int32", name="ids"), keras.Input((1,), name="extra")
    mean = layers.GlobalAveragePooling1D(name="mean")(layers.Embedding(10, 3)(ids))
    score = layers.Dense(1, name="score")(layers.Concatenate()([mean, extra]))
    if as_dict:
        return keras.Model({"ids": ids, "extra": extra}, {"mean": mean, "score": score})
    return keras.Model([ids, extra], [mean, score])


def test_an_image_gets_the_librarys_own_answer(client, scores_alone):
    expected = [scores_alone(image) for image in IMAGES]
    for wrap in (bytes, b64, lambda image: {"b64": b64(image)}, lambda image: {"file": image}):
        assert client.predict(map(wrap, IMAGES)) == expected


def test_an_array_beside_an_image(client, scores_alone):
    answers = client.predict([np.asarray(noise(16, 12)).tolist(), IMAGES[1]])
    assert answers == [scores_alone(image) for image in IMAGES[:2]]


def test_options_for_images(classifier_dir, scores_alone):
    client = Client(
        KerasModel, classifier_dir, options={"interpolation": "bicubic", "rescale": 0.5}
    )
    expected = [scores_alone(image, 0.5, interpolation="bicubic") for image in IMAGES]
    assert client.predict(IMAGES) == expected


@pytest.mark.parametrize(
    ("shape", "mode", "size", "arrange"),
    [
        ((6, 8), "grayscale", (6, 8), np.squeeze),
        ((6, 8, 1), "grayscale", (6, 8), np.asarray),
        ((6, 8, 4), "rgba", (6, 8), np.asarray),
        ((3, 6, 8), "rgb", (6, 8), lambda pixels: pixels.transpose(2, 0, 1)),
        ((None, None, 3), "rgb", None, np.asarray),
    ],
)
def test_an_image_takes_the_shape_of_the_input(tmp_path, shape, mode, size, arrange):
    client = client_for(keras.Sequential([keras.Input(shape), layers.Identity()]), tmp_path)
    for image, answer in zip(IMAGES, client.predict(IMAGES), strict=True):
        loaded = keras.utils.load_img(io.BytesIO(image), mode, size)
        assert answer == arrange(keras.utils.img_to_array(loaded)).tolist()


@pytest.mark.parametrize("as_dict", [False, True])
def test_several_inputs_and_outputs_with_rows_of_unlike_lengths(tmp_path, as_dict):
    model = two_towers(as_dict)
    items = [{"extra": 0.5, "ids": [1, 2]}, {"ids": [3, 4, 9], "extra": [2]}]
    items.append({"ids": [7, 7], "extra": -1})
    for item, answer in zip(items, client_for(model, tmp_path).predict(items), strict=True):
        given = {"ids": np.array([item["ids"]]), "extra": np.reshape(item["extra"], (1, 1))}
        alone = model.predict(given if as_dict else list(given.values()), verbose=0)
        mean, score = (alone["mean"], alone["score"]) if as_dict else alone
        assert answer["mean"] == pytest.approx(mean[0].tolist(), abs=1e-5)
        assert answer["score"] == pytest.approx(score[0].tolist(), abs=1e-5)


@keras.saving.register_keras_serializable("tests")
class Subclassed(keras.Model):
    def __init__(self, **arguments):
        super().__init__(**arguments)
        self.dense = layers.Dense(2)

    def call(self, x):
        return self.dense(x)


def test_a_subclassed_model_declares_no_inputs(tmp_path):
    model = Subclassed()
    expected = pytest.approx(model.predict(np.array([[1.0, 2, 3]]), verbose=0)[0], abs=1e-5)
    client = client_for(model, tmp_path)
    assert client.predict([[1, 2, 3], [1.0, 2.0, 3.0]]) == [expected, expected]
    message = refusal(client, [1, 2])
    assert "incompatible" in message
    assert "\x1b" not in message


def test_a_bad_image_gets_a_400(client, tmp_path):
    for item, reason in bad_images(tmp_path / "real.png"):
        assert reason in refusal(client, item)
    assert "[12, 16, 3], not [2]" in refusal(client, [1, 2])


def test_a_bad_array_gets_a_400(tmp_path):
    client = client_for(two_towers(as_dict=False), tmp_path, max_elements=100)
    for ids, reason in [
        ([], "is empty"),
        ([[1]], "shape [any]"),
        ([1.5], "do not fit"),
        ([2**40], "do not fit"),
        ([1] * 200, "max_elements"),
        ([1, 99], "99 is not in [0, 10)"),
        (IMAGES[0], "takes an array"),
    ]:
        assert reason in refusal(client, {"ids": ids, "extra": 1})


def test_code_in_a_model_runs_only_when_asked_for(tmp_path):
    model = keras.Sequential([keras.Input((1,)), layers.Lambda(lambda x: x * 2)])
    for name in ("model.h5", "model.keras"):
        model.save(tmp_path / name)
        with pytest.raises(SetupError, match="trust_remote_code"):
            Client(KerasModel, tmp_path)
    assert client_for(model, tmp_path, trust_remote_code=True).predict([[2]]) == [[4]]


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"backend": "tf"}, "unknown backend"),
        ({"backend": "torch"}, "already imported on tensorflow"),
        ({"interpolation": "cubic"}, 'Did you mean "bicubic"'),
    ],
)
def test_a_bad_option_stops_the_load(classifier_dir, monkeypatch, options, reason):
    monkeypatch.setenv("KERAS_BACKEND", "tensorflow")
    with pytest.raises(SetupError, match=reason):
        Client(KerasModel, classifier_dir, options=options)


def test_a_gpu_that_tensorflow_cannot_see_is_an_error(classifier_dir):
    handler = KerasModel()
    handler.options = {}
    with pytest.raises(SetupError, match="sees no such GPU"):
        handler.load(classifier_dir, "cuda:99")


@pytest.mark.parametrize("name", ["any.keras", "any.h5", ""])
def test_each_format_is_recognised_and_loads(classifier, scores_alone, tmp_path, name):
    classifier.save(tmp_path / name, zipped=bool(name))
    before = sorted(tmp_path.rglob("*"))
    assert catalog.choose(tmp_path, "it").class_name == "KerasModel"
    assert Client(KerasModel, tmp_path).predict(IMAGES[:1]) == [scores_alone(IMAGES[0])]
    assert sorted(tmp_path.rglob("*")) == before


def test_weights_alone_are_not_a_model(classifier, tmp_path):
    classifier.save_weights(tmp_path / "model.weights.h5")
    assert recognise_keras(tmp_path) is None


def test_place_leaves_a_tensorflow_model_alone(classifier):
    import torch

    before = classifier.get_weights()
    parts = place({"keras": classifier, "torch": torch.nn.Linear(1, 1)}, "meta")
    assert parts["torch"].weight.is_meta
    assert parts["keras"] is classifier
    np.testing.assert_equal(classifier.get_weights(), before)


def test_place_leaves_a_model_on_the_torch_back_end_alone(classifier_dir):
    code = (
        "import keras, surehand, sys;"
        "model = surehand.place(keras.saving.load_model(sys.argv[1]), 'meta');"
        "sys.exit({each.is_meta for each in model.parameters()} != {False})"
    )
    command = [sys.executable, "-c", code, classifier_dir / "model.keras"]
    subprocess.run(command, env={**os.environ, "KERAS_BACKEND": "torch"}, check=True)


@pytest.mark.gpu
def test_on_a_gpu(classifier_dir, scores_alone):
    # On torch, because this environment's TensorFlow is the build without CUDA.
    how = {"KERAS_BACKEND": "torch", "NVIDIA_TF32_OVERRIDE": "0"}
    with serve(classifier_dir, "--set", "device=cuda:0", env=how) as server:
        assert "on cuda:0" in server.log
        assert server.predict([b64(IMAGES[0])]) == [scores_alone(IMAGES[0])]


def test_the_handler_to_copy(classifier_dir, client):
    handler = HandlerFile(REPO / "handlers/keras_model.py")()
    labelled = Client(handler, classifier_dir, options={"labels": list("abcde")})
    (scores,) = client.predict(IMAGES[:1])
    best = {"label": "abcde"[np.argmax(scores)], "score": pytest.approx(max(scores))}
    assert labelled.predict(IMAGES[:1], top_k=1) == [[best]]


def test_a_folder_serves_with_no_code_on_the_torch_back_end(classifier_dir, scores_alone, tmp_path):
    folder = shutil.copytree(classifier_dir, tmp_path / "model")
    (folder / "model-config.yaml").write_text("handler:\n  backend: torch\n")
    with serve(folder) as server:
        assert server.predict(list(map(b64, IMAGES))) == list(map(scores_alone, IMAGES))
        assert server.v1([[1, 2]]).status_code == 400


def test_a_folder_packs_for_torchserve(classifier_dir, scores_alone, tmp_path):
    archive, image = pack(classifier_dir, tmp_path), IMAGES[1]
    assert "tensorflow" in zipfile.Path(archive, "requirements.txt").read_text()
    images = {"name": "image", "datatype": "BYTES", "shape": [1], "data": [b64(image)]}
    with serve(archive, host="torchserve") as server:
        answers = [
            server.post("/predictions/{}", content=image).json(),
            server.post("/predictions/{}", files={"photo": ("photo.jpg", image)}).json(),
            server.post("/v2/models/{}/infer", json={"inputs": [images]}).json()["outputs"][0][
                "data"
            ],
        ]
    assert answers == [scores_alone(image)] * 3


@pytest.mark.parametrize("precision", ["bfloat16", "float16"])
def test_half_precision_is_keras_mixed_precision(client, classifier_dir, precision):
    mixed = client_in(precision, KerasModel, classifier_dir)
    assert mixed.handler.model.layers[-1].compute_dtype == precision
    error = abs(np.array(mixed.predict(IMAGES)) - client.predict(IMAGES)).max()
    assert 1e-6 < error < 0.02


def test_a_model_that_overflows_float16_stays_in_float32(tmp_path, caplog):
    huge = layers.Dense(2, kernel_initializer=keras.initializers.Constant(1e6))
    expected = client_for(keras.Sequential([keras.Input((2,)), huge]), tmp_path).predict([[1, 2]])
    assert client_in("float16", KerasModel, tmp_path).predict([[1, 2]]) == expected
    assert "Falling back to float32" in caplog.text


@pytest.mark.parametrize("channels", [1, 3])
def test_one_picture_gets_one_answer(tmp_path, channels):
    model = keras.Sequential([keras.Input((*GREY.shape, channels)), layers.Identity()])
    client = client_for(model, tmp_path)
    for answer in client.predict(list(ENCODINGS.values())):
        np.testing.assert_array_equal(answer, np.dstack([GREY] * channels))
    assert client.handler.examples[0].startswith(b"\x89PNG")  # So `serve` shows an upload.


def test_an_output_whose_rows_are_its_columns_is_never_split(tmp_path):
    rows = keras.Input((None,))
    client = client_for(keras.Model(rows, keras.ops.transpose(rows)), tmp_path)
    with pytest.raises(RequestError, match="first dimension must count the rows"):
        client.predict([[1, 2, 3], [4, 5, 6], [7, 8, 9]])


def test_a_model_trained_on_16_bits_can_keep_them(tmp_path):
    image = keras.Input((2, 2, 1))
    model, upload = keras.Model(image, layers.Flatten()(image)), Image.new("I;16", (2, 2), 3000)
    client = client_for(model, tmp_path, keep_bit_depth=True)
    expected = keras.utils.load_img(io.BytesIO(saved(upload)), color_mode="grayscale")
    assert client.predict([saved(upload)]) == [np.ravel(expected).tolist()] == [[3000] * 4]
