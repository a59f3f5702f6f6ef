"""ONNX files as skl2onnx writes them."""

import numpy as np
import pytest
from skl2onnx import to_onnx
from skl2onnx.common.data_types import StringTensorType
from sklearn.compose import make_column_transformer
from sklearn.linear_model import LogisticRegression
from sklearn.multioutput import MultiOutputClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder

from support.servers import HOSTS, pack, serve
from support.tabular_models import ROWS, TEXTS, classifier, numbers, table, text_pipeline
from surehand import OnnxModel
from surehand.testing import Client


def convert(model, folder, sample=None, **how):
    folder.mkdir(exist_ok=True)
    (folder / "model.onnx").write_bytes(to_onnx(model, sample, **how).SerializeToString())
    return folder


def assert_classified(answers, model, inputs):
    names = [str(name) for name in model.classes_]
    assert answers == [
        {
            "output_label": label,
            "output_probability": pytest.approx(dict(zip(names, row)), abs=1e-5),
        }
        for label, row in zip(model.predict(inputs).tolist(), model.predict_proba(inputs))
    ]


def test_a_zipmap_is_split_into_rows_that_share_a_call(tmp_path, caplog):
    caplog.set_level("INFO", "surehand")
    client = Client(OnnxModel, convert(classifier(), tmp_path, np.float32(ROWS)))
    assert_classified(client.predict(ROWS), classifier(), ROWS)
    assert "Loaded OnnxModel" in caplog.text
    assert "one item at a time" not in caplog.text


def test_class_labels_are_not_split_among_as_many_items(tmp_path):
    options = {"zipmap": False, "output_class_labels": True}
    client = Client(OnnxModel, convert(classifier(), tmp_path, np.float32(ROWS), options=options))
    assert [each["class_labels"] for each in client.predict(ROWS[:3])] == [[0, 1, 2]] * 3


def test_a_sequence_with_a_tensor_for_each_target(tmp_path):
    rows, classes = numbers()
    model = MultiOutputClassifier(LogisticRegression()).fit(rows, np.c_[classes, 2 - classes])
    convert(model, tmp_path, np.float32(ROWS), options={"zipmap": False})
    answers = [each["probabilities"] for each in Client(OnnxModel, tmp_path).predict(ROWS[:2])]
    np.testing.assert_allclose(answers, np.stack(model.predict_proba(ROWS[:2]), 1), atol=1e-5)


@pytest.mark.parametrize("shape", [[None], [None, 1]])
def test_texts(tmp_path, shape):
    model = text_pipeline()
    options = {id(model[0]): {"locale": "C"}}
    convert(model, tmp_path, initial_types=[("text", StringTensorType(shape))], options=options)
    assert_classified(Client(OnnxModel, tmp_path).predict(TEXTS), model, TEXTS)


@pytest.mark.parametrize("host", HOSTS)
def test_columns_of_text_and_numbers_from_an_archive(tmp_path, host):
    frame, classes = table()
    frame = frame.rename(columns={"unit price": "price"}).astype({"price": "float32"})
    steps = make_column_transformer((OneHotEncoder(), ["colour", "size"]), remainder="passthrough")
    model = make_pipeline(steps, LogisticRegression()).fit(frame, classes)
    with serve(pack(convert(model, tmp_path / "saved", frame), tmp_path), host=host) as server:
        assert_classified(server.predict(frame[:5].to_dict("records")), model, frame[:5])
        assert server.v1([{"price": 1, "colour": "pink", "size": 10}]).status_code == 400
        tensors = [
            {"name": name, "datatype": kind, "shape": [5, 1], "data": frame[name][:5].tolist()}
            for name, kind in [("price", "FP32"), ("colour", "BYTES"), ("size", "INT64")]
        ]
        reply = server.post("/v2/models/{}/infer", json={"inputs": tensors})
        assert reply.json()["outputs"][0]["data"] == model.predict(frame[:5]).tolist()
