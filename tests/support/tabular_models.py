"""Tiny saved ONNX and scikit-learn models. They need only what .venv holds."""

from pathlib import Path

import joblib
import numpy as np
import onnx
import onnx.parser

ROWS = [[0.5, -1.0, 2.0], [-2.0, 0.25, 0.0], [1.0, 1.0, -3.0], [0.0, 3.0, 0.5]]
"""Items for the models of `onnx_model` and `sklearn_model`."""
TEXTS = ["a good film", "a dull film", "good fun", "dull and long"]
COLOURS = ["blue", "green", "red"]


def numbers():
    """Return rows of three numbers, and a class from 0 to 2 for each."""
    rows = np.random.default_rng(0).normal(size=(120, 3))
    return rows, rows.argmax(axis=1)


def table():
    """Return a DataFrame of numbers, text and whole numbers, and a class that needs all three."""
    import pandas as pd

    random = np.random.default_rng(0)
    frame = pd.DataFrame(
        {
            "unit price": random.normal(size=300),
            "colour": random.choice(COLOURS, 300),
            "size": random.choice([10, 20, 30], 300),
        }
    )
    score = frame["unit price"] + 2 * (frame["colour"] == "red") - (frame["size"] == 20)
    return frame, (score > 0.3).astype(int)


def save_graph(folder, text, weights=None, name="model.onnx", **saving):
    """Save a graph that is written in ONNX's text syntax, and return the folder."""
    model = onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["": 17]> graph {text}')
    for key, value in (weights or {}).items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(value, key))
    Path(folder).mkdir(parents=True, exist_ok=True)
    onnx.save(model, Path(folder, name), **saving)
    return Path(folder)


def onnx_model(folder, batch="N", **saving):
    """Save a network with the input x of [batch, 3] and the output y of [batch, 2]."""
    text = f"(float[{batch}, 3] x) => (float[{batch}, 2] y) {{ h = MatMul(x, w) y = Tanh(h) }}"
    weights = np.random.default_rng(0).normal(size=(3, 2)).astype(np.float32)
    return save_graph(folder, text, {"w": weights}, **saving)


def onnx_answers(folder, rows):
    """Return onnxruntime's own answers from the model that `onnx_model` saved."""
    import onnxruntime

    session = onnxruntime.InferenceSession(Path(folder, "model.onnx"))
    return [session.run(None, {"x": np.float32([row])})[0][0].tolist() for row in rows]


def save_pickle(folder, model, name="model.joblib", **saving):
    Path(folder).mkdir(parents=True, exist_ok=True)
    joblib.dump(model, Path(folder, name), **saving)
    return Path(folder)


def classifier():
    from sklearn.linear_model import LogisticRegression

    return LogisticRegression().fit(*numbers())


def sklearn_model(folder):
    """Save a classifier of rows of three numbers."""
    return save_pickle(folder, classifier())


def sklearn_answers(folder, rows):
    """Return scikit-learn's own answers from the model that `sklearn_model` saved."""
    return joblib.load(Path(folder, "model.joblib")).predict(rows).tolist()


def text_pipeline(**settings):
    from sklearn.feature_extraction.text import TfidfVectorizer
    from sklearn.linear_model import LogisticRegression
    from sklearn.pipeline import make_pipeline

    pipeline = make_pipeline(TfidfVectorizer(**settings), LogisticRegression())
    return pipeline.fit(TEXTS, ["good", "bad", "good", "bad"])
