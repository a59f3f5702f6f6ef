"""Models of rows and images: TorchScript, ONNX, scikit-learn, boosters, Keras and EasyOCR."""

import base64
import io

import numpy as np
import torch

from conformance.case import Case
from conformance.cases.huggingface import IMAGES
from support import easyocr_models, tabular_models
from support.items import b64, saved

_ROWS = {"items": tabular_models.ROWS, "overlong": [[1.0] * 4, [1.0] * 5000], "empty": [[], [1.0]]}


def _torch_module(is_exported):
    def save(root):
        torch.manual_seed(0)
        module = torch.nn.Sequential(torch.nn.Linear(3, 8), torch.nn.Tanh(), torch.nn.Linear(8, 2))
        if is_exported:
            shapes = [{0: torch.export.Dim("rows", max=1024)}]
            program = torch.export.export(module, (torch.ones(2, 3),), dynamic_shapes=shapes)
            torch.export.save(program, root / "model.pt2")
        else:
            torch.jit.script(module).save(root / "model.pt")
        return root

    return save


def _by_row(predict):
    return lambda row: predict(np.float32([row]))[0]


def _by_tensor(module):
    return _by_row(lambda rows: module(torch.from_numpy(rows)))


def _skops_model(root):
    import skops.io

    skops.io.dump(tabular_models.classifier(), root / "model.skops")
    return root


def _skops(folder):
    import skops.io

    return _by_row(skops.io.load(folder / "model.skops").predict)


def _xgboost_model(root):
    import xgboost

    model = xgboost.XGBClassifier(n_estimators=3).fit(*tabular_models.numbers())
    model.save_model(root / "model.ubj")
    return root


def _xgboost(folder):
    import xgboost

    model = xgboost.XGBClassifier()
    model.load_model(folder / "model.ubj")
    return _by_row(model.predict)


def _lightgbm_model(root):
    import lightgbm

    rows = lightgbm.Dataset(*tabular_models.numbers())
    lightgbm.train({"verbose": -1}, rows, 5).save_model(root / "model.lgb")
    return root


def _lightgbm(folder):
    import lightgbm

    return _by_row(lightgbm.Booster(model_file=folder / "model.lgb").predict)


def _keras_model(root):
    import keras
    from keras import layers

    keras.utils.set_random_seed(0)
    body = [keras.Input((12, 16, 3)), layers.Rescaling(1 / 255), layers.Conv2D(4, 3)]
    keras.Sequential([*body, layers.Flatten(), layers.Dense(5)]).save(root / "model.keras")
    return root


def _keras(folder):
    import keras

    model = keras.saving.load_model(folder / "model.keras")

    def scores(item):
        image = keras.utils.load_img(io.BytesIO(base64.b64decode(item)), target_size=(12, 16))
        return model.predict(keras.utils.img_to_array(image)[None], verbose=0)[0]

    return scores


def _easyocr(folder):
    reader = easyocr_models.reader_of(folder)
    return lambda item: [
        {"text": text, "score": score, "box": np.asarray(box)}
        for box, text, score in reader.readtext(base64.b64decode(item))
    ]


def _writing(*arguments):
    return b64(saved(easyocr_models.written(*arguments)))


CASES = {
    "torchscript": Case(
        "TorchModule",
        _torch_module(is_exported=False),
        lambda folder: _by_tensor(torch.jit.load(folder / "model.pt")),
        **_ROWS,
    ),
    "torch-export": Case(
        "TorchModule",
        _torch_module(is_exported=True),
        lambda folder: _by_tensor(torch.export.load(folder / "model.pt2").module()),
        **_ROWS,
    ),
    "onnx": Case(
        "OnnxModel",
        tabular_models.onnx_model,
        lambda folder: lambda row: tabular_models.onnx_answers(folder, [row])[0],
        **_ROWS,
    ),
    "joblib": Case(
        "SklearnModel",
        tabular_models.sklearn_model,
        lambda folder: lambda row: tabular_models.sklearn_answers(folder, [row])[0],
        **_ROWS,
    ),
    "skops": Case("SklearnModel", _skops_model, _skops, environment="tabular", **_ROWS),
    "xgboost": Case("SklearnModel", _xgboost_model, _xgboost, environment="tabular", **_ROWS),
    "lightgbm": Case("SklearnModel", _lightgbm_model, _lightgbm, environment="tabular", **_ROWS),
    "keras": Case("KerasModel", _keras_model, _keras, environment="keras", **IMAGES),
    "easyocr": Case(
        "EasyOCRReader",
        easyocr_models.save_weights,
        _easyocr,
        items=[_writing("Hello world 42"), _writing("Exit", (96, 64))],
        overlong=[_writing("Exit", (3000, 1))],
        empty=["", _writing("", (1, 1))],
        environment="easyocr",
    ),
}
