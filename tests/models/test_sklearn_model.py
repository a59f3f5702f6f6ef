import pickle
import sys
import types

import jsonschema
import numpy as np
import pandas as pd
import pytest
import sklearn.base
from hypothesis import given
from hypothesis import strategies as st
from sklearn.cluster import KMeans
from sklearn.compose import make_column_transformer
from sklearn.ensemble import HistGradientBoostingClassifier, RandomForestClassifier
from sklearn.feature_extraction import DictVectorizer
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, OneHotEncoder, StandardScaler

from support.servers import HOSTS, REPO, pack, serve
from support.strategies import json_values
from support.tabular_models import (
    ROWS,
    TEXTS,
    classifier,
    numbers,
    save_pickle,
    sklearn_model,
    table,
    text_pipeline,
)
from surehand import SklearnModel
from surehand.core.engine import loading
from surehand.core.engine.discovery import HandlerFile
from surehand.core.engine.model_info import model_info_of
from surehand.core.model_config import ModelConfig
from surehand.testing import Client, RequestError, SetupError

FRAME, CLASSES = table()
RECORD = {"size": 20, "unit price": 0.5, "colour": "red"}


def client_for(folder, model, **options):
    return Client(SklearnModel, save_pickle(folder, model), options=options)


def assert_400(client, items, reason, **parameters):
    with pytest.raises(RequestError, match=reason) as caught:
        client.predict(items, **parameters)
    assert caught.value.status == 400


def mixed_pipeline():
    steps = make_column_transformer(
        (make_pipeline(SimpleImputer(strategy="most_frequent"), OneHotEncoder()), ["colour"]),
        (OneHotEncoder(handle_unknown="ignore"), ["size"]),
        (SimpleImputer(), ["unit price"]),
    )
    return make_pipeline(steps, LogisticRegression()).fit(FRAME, CLASSES)


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    return client_for(tmp_path_factory.mktemp("plain"), classifier())


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    return client_for(tmp_path_factory.mktemp("mixed"), mixed_pipeline())


@pytest.mark.parametrize("method", ["predict", "predict_proba", "decision_function"])
def test_each_method_gives_the_librarys_answer(plain, method):
    expected = getattr(classifier(), method)(ROWS)
    np.testing.assert_allclose(plain.predict(ROWS, method=method), expected)


def test_only_the_models_own_methods_are_offered(plain, tmp_path):
    for method in ("transform", "fit"):
        assert_400(plain, ROWS, "It has predict, predict_proba, predict_log", method=method)
    assert np.shape(client_for(tmp_path, classifier(), method="predict_proba").predict(ROWS)) == (
        4,
        3,
    )
    with pytest.raises(SetupError, match='no method "transform"'):
        client_for(tmp_path, classifier(), method="transform")


@pytest.mark.parametrize(
    ("item", "reason"),
    [
        ([1, 2], "takes 3 values in a row, and this has 2"),
        ([], "and this has 0"),
        (1, r"one row is \[\[1, 2, 3\]\]"),
        ([1, 2, None], "contains NaN. A null is read as NaN"),
        ([1, 2, float("inf")], "infinity"),
        ([1, 2, 10**400], "too large"),
        ([1, 2, "x"], "could not convert string"),
        ([1, 2, [3]], "column 2 must be a number"),
        ({"a": 1}, "without column names"),
    ],
)
def test_a_bad_row_gets_a_400(plain, item, reason):
    assert_400(plain, [ROWS[0], item], reason)


def test_records_and_rows_get_the_answers_that_they_get_alone(mixed):
    records = [RECORD, {**RECORD, "size": 10.0, "unit price": 1}, {**RECORD, "size": 99}]
    records += [{**RECORD, name: None} for name in RECORD] + [dict.fromkeys(RECORD)]
    frame = pd.DataFrame(records)[FRAME.columns].fillna(np.nan)
    expected = mixed.handler.model.predict_proba(frame)
    rows = [[each[name] for name in FRAME.columns] for each in records]
    for items in (records, rows):
        np.testing.assert_allclose(mixed.predict(items, method="predict_proba"), expected)
        alone = [mixed.predict([item], method="predict_proba")[0] for item in items]
        np.testing.assert_allclose(alone, expected)


def test_a_number_sent_as_text_is_not_taken_for_a_new_category(mixed):
    items = [RECORD, {**RECORD, "size": "20", "unit price": "0.5"}]
    first, second = mixed.predict(items, method="predict_proba")
    assert first == second


@pytest.mark.parametrize(
    ("item", "reason"),
    [
        ({**RECORD, "color": "red"}, 'unknown column "color". Did you mean "colour"'),
        ({"size": 10, "colour": "red"}, '"unit price" is missing'),
        ({**RECORD, "colour": "pink"}, "unknown categories.*pink"),
        ({**RECORD, "colour": 3}, '"colour" takes text'),
        ({**RECORD, "size": "big"}, '"size" takes a number'),
    ],
)
def test_a_bad_record_gets_a_400(mixed, item, reason):
    assert_400(mixed, [RECORD, item], reason)


@given(json_values | st.fixed_dictionaries(dict.fromkeys(RECORD, json_values)))
def test_any_item_gets_an_answer_or_a_400(mixed, item):
    try:
        outcome = mixed.predict([item])[0]
    except RequestError as error:
        outcome = error.status
    assert outcome in (0, 1, 400)


@pytest.mark.parametrize("missing", [None, np.nan])
def test_null_is_the_missing_category_that_the_model_was_trained_on(tmp_path, missing):
    frame = pd.DataFrame({"colour": ["red", missing]}, dtype=object)
    encoder = OneHotEncoder(handle_unknown="ignore", sparse_output=False).fit(frame)
    assert client_for(tmp_path, encoder).predict([[None], "red"]) == [[0, 1], [1, 0]]


def test_a_model_that_takes_missing_values_and_pandas_categories(tmp_path):
    frame = FRAME.astype({"colour": "category", "size": "category"})
    model = HistGradientBoostingClassifier(max_iter=3, categorical_features="from_dtype")
    model.fit(frame, CLASSES)
    frame.loc[0, "colour"] = frame.loc[1, "unit price"] = np.nan
    items = frame[:6].astype(object).where(frame.notna(), None).to_dict("records")
    answers = client_for(tmp_path, model).predict(items, method="predict_proba")
    np.testing.assert_allclose(answers, model.predict_proba(frame[:6]))


def test_a_text_pipeline(tmp_path):
    client = client_for(tmp_path, text_pipeline())
    assert client.predict([TEXTS[0], [TEXTS[1]]]) == ["good", "bad"]
    assert client.predict([""]) == text_pipeline().predict([""]).tolist()
    assert_400(client, [[1, 2]], "takes a text")


def test_a_pipeline_of_dicts(tmp_path):
    records = FRAME.to_dict("records")
    model = make_pipeline(DictVectorizer(), LogisticRegression()).fit(records, CLASSES)
    assert client_for(tmp_path, model).predict(records[:9]) == model.predict(records[:9]).tolist()


def test_sparse_rows_stay_sparse(tmp_path):
    client = client_for(tmp_path, CountVectorizer().fit(["aa bb cc"]))
    assert client.predict(["cc aa cc", "dd"]) == [
        {"indices": [0, 2], "values": [1, 2]},
        {"indices": [], "values": []},
    ]


def test_several_targets_are_not_taken_for_rows(tmp_path):
    rows, classes = numbers()
    model = RandomForestClassifier(2, n_jobs=-1).fit(rows, np.c_[classes, classes > 0])
    client = client_for(tmp_path, model)
    first, second = model.predict_proba(ROWS[:2])
    assert client.predict(ROWS[:2], method="predict_proba") == [
        {"output_0": first[row].tolist(), "output_1": second[row].tolist()} for row in (0, 1)
    ]
    assert client.handler.model.n_jobs == 1


def test_clusters_that_were_found_in_float32(tmp_path):
    model = KMeans(3, n_init=1).fit(np.float32(numbers()[0]))
    assert client_for(tmp_path, model).predict(ROWS) == model.predict(np.float32(ROWS)).tolist()


def test_unknown_code_sees_one_row_at_a_time_unless_told_otherwise(tmp_path):
    running_total = FunctionTransformer(np.cumsum, kw_args={"axis": 0})
    model = make_pipeline(running_total, LinearRegression()).fit(*numbers())
    alone = [model.predict([row])[0] for row in ROWS]
    assert client_for(tmp_path, model).predict(ROWS) == alone
    assert client_for(tmp_path, model, independent_rows=True).predict(ROWS) != alone


def test_unknown_code_gets_numbers_as_numbers(tmp_path):
    client = client_for(tmp_path, FunctionTransformer(np.nan_to_num).fit(ROWS))
    assert client.predict([[1, 0.5, None]]) == [[1, 0.5, 0]]


def test_examples_are_derived(plain, mixed):
    assert plain.handler.examples == [[1, 1, 1]]
    assert mixed.handler.examples == [[pytest.approx(FRAME["unit price"].mean()), "red", 10]]


@pytest.mark.parametrize(
    ("held", "reason"),
    [
        ({"model": classifier()}, "holds a dict, which is not a model"),
        (FRAME, "holds a DataFrame, which is not a model"),
        (LogisticRegression(), "not fitted"),
        (make_pipeline(StandardScaler(), LogisticRegression()), "not fitted"),
        (make_pipeline(FunctionTransformer(np.sort), LogisticRegression()), "not fitted"),
        (text_pipeline().set_params(tfidfvectorizer__input="filename"), "each text as a path"),
    ],
)
def test_a_pickle_that_cannot_be_served_is_refused(tmp_path, held, reason):
    with pytest.raises(SetupError, match=reason):
        client_for(tmp_path, held)


@pytest.mark.parametrize("compress", [0, 3])
@pytest.mark.parametrize("kept", [0, 0.5, 0.9])
def test_a_cut_file_is_refused(tmp_path, kept, compress):
    path = save_pickle(tmp_path, classifier(), compress=compress) / "model.joblib"
    path.write_bytes(path.read_bytes()[: int(path.stat().st_size * kept)])
    with pytest.raises(SetupError, match=r"model\.joblib cannot be loaded.*damaged"):
        Client(SklearnModel, tmp_path)


@pytest.mark.parametrize(
    ("module", "reason"),
    [("absent_trees", "pip install absent-trees"), ("__main__", "the script that saved it")],
)
def test_missing_code_is_named(tmp_path, monkeypatch, module, reason):
    own = type("Own", (), {"__module__": module})
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, module, types.SimpleNamespace(Own=own))
        (tmp_path / "model.pkl").write_bytes(pickle.dumps(own()))
    with pytest.raises(SetupError, match=reason):
        Client(SklearnModel, tmp_path)


def test_another_version_of_scikit_learn_is_logged_once(tmp_path, monkeypatch, caplog):
    with monkeypatch.context() as patch:
        patch.setattr(sklearn.base, "__version__", "1.0.2")
        save_pickle(tmp_path, text_pipeline())
    Client(SklearnModel, tmp_path)
    assert caplog.text.count("pip install scikit-learn==1.0.2") == 1


def test_a_model_is_never_served_without_the_scaler_beside_it(tmp_path):
    save_pickle(sklearn_model(tmp_path), StandardScaler().fit(ROWS), "scaler.pkl")
    with pytest.raises(SetupError, match=r"several models: model\.joblib, scaler\.pkl"):
        Client(SklearnModel, tmp_path)
    assert Client(SklearnModel, tmp_path, options={"file": "model.joblib"}).predict(ROWS[:1]) == [2]
    (tmp_path / "model.joblib").unlink()
    for other in ("weights.pt", "own.pkl"):
        save_pickle(tmp_path, types.SimpleNamespace(), other)
        with pytest.raises(SetupError, match=f"may only prepare the input for {other}"):
            Client(SklearnModel, tmp_path)


def test_a_gpu_is_never_claimed(tmp_path, monkeypatch):
    monkeypatch.setattr(loading, "choose_device", lambda *_: "cuda:0")
    assert Client(SklearnModel, sklearn_model(tmp_path)).handler.device == "cpu"
    with pytest.raises(SetupError, match="runs only on the CPU"):
        Client(SklearnModel, tmp_path, device="cuda")


def test_the_handler_to_copy(tmp_path):
    handler = HandlerFile(REPO / "handlers/sklearn_model.py")()
    (answer,) = Client(handler, save_pickle(tmp_path, text_pipeline())).predict(TEXTS[:1])
    assert answer == dict(zip(["bad", "good"], text_pipeline().predict_proba(TEXTS[:1])[0]))


@pytest.mark.slow
@pytest.mark.parametrize("host", HOSTS)
def test_an_archive_answers_on_each_route(tmp_path, host):
    model = mixed_pipeline()
    expected = model.predict(FRAME[:8]).tolist()
    tensors = [
        {"name": name, "datatype": datatype, "shape": shape, "data": FRAME[name][:8].tolist()}
        for name, datatype, shape in [
            ("size", "INT64", [8]),
            ("colour", "BYTES", [8, 1]),
            ("unit price", "FP64", [8, 1]),
        ]
    ]
    with serve(pack(save_pickle(tmp_path / "saved", model), tmp_path), host=host) as server:
        assert server.predict(FRAME[:8].to_dict("records")) == expected
        reply = server.post("/v2/models/{}/infer", json={"inputs": tensors})
        assert reply.json()["outputs"][0]["data"] == expected
        form = {name: str(value) for name, value in FRAME.iloc[0].items()}
        assert server.post("/predictions/{}", data=form).json() == expected[0]
        refused = server.v1([[1, 2]])
        assert refused.status_code == 400
        assert "takes 3 values in a row, and this has 2" in refused.text


def test_a_category_that_was_a_float32_is_found(tmp_path):
    frame = pd.DataFrame({"dose": np.array([0.1, 0.7], np.float32)})
    model = make_pipeline(OneHotEncoder(handle_unknown="ignore"), LinearRegression())
    client = Client(SklearnModel, save_pickle(tmp_path, model.fit(frame, [0, 10])))
    assert client.predict([{"dose": 0.7}]) == pytest.approx([10])


def test_a_null_is_the_none_that_an_earlier_step_turned_into_text(tmp_path):
    frame = pd.DataFrame({"plan": ["basic", None]}, dtype=object)
    as_text = FunctionTransformer(pd.DataFrame.astype, kw_args={"dtype": str})
    model = make_pipeline(as_text, OneHotEncoder(handle_unknown="ignore"), LinearRegression())
    client = Client(SklearnModel, save_pickle(tmp_path, model.fit(frame, [0, 10])))
    assert client.predict([{"plan": None}]) == pytest.approx([10])


def test_the_published_schema_has_the_columns_and_fits_the_example(tmp_path):
    steps = make_column_transformer((OneHotEncoder(), ["colour"]), remainder="passthrough")
    save_pickle(tmp_path, make_pipeline(steps, LogisticRegression()).fit(FRAME, CLASSES))
    spec = loading.ModelSpec(lambda: SklearnModel, tmp_path, ModelConfig({}))
    item = model_info_of(loading.Loader(spec).engine()).schema.item
    fits = jsonschema.Draft202012Validator(item).is_valid
    assert all(map(fits, [RECORD, *item["examples"]]))
    assert not any(map(fits, [{**RECORD, "id": 1}, {**RECORD, "colour": 1}, [0.5, "red"], "red"]))
