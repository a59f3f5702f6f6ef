"""XGBoost and LightGBM, in their own formats, pickled and saved by skops."""

import lightgbm
import numpy as np
import pytest
import skops.io
import xgboost
from sklearn.compose import make_column_transformer
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, StandardScaler

from support.servers import pack, serve
from support.tabular_models import ROWS, classifier, numbers, save_pickle, table
from surehand import SklearnModel
from surehand.models import catalog
from surehand.models.catalog import choose
from surehand.models.model_files import modules_for
from surehand.testing import Client, RequestError, SetupError

FRAME, CLASSES = table()
FRAME = FRAME.astype({"colour": "category", "size": "category"})
ASKED = FRAME[:12].copy()
ASKED.loc[0, "colour"] = ASKED.loc[1, "size"] = ASKED.loc[2, "unit price"] = np.nan
RECORDS = ASKED.astype(object).where(ASKED.notna(), None).to_dict("records")


def estimator(library):
    if library == "xgboost":
        return xgboost.XGBClassifier(n_estimators=5, enable_categorical=True, n_jobs=1)
    return lightgbm.LGBMClassifier(n_estimators=5, verbose=-1, n_jobs=1, min_data_per_group=5)


def booster_of(model):
    return model.get_booster() if isinstance(model, xgboost.XGBModel) else model.booster_


def save(model, path):
    if path.suffix == ".skops":
        skops.io.dump(model, path)
    elif path.suffix == ".pkl":
        save_pickle(path.parent, model, path.name)
    else:
        model.save_model(path)
    return path.parent


def assert_answers(client, expected, **parameters):
    np.testing.assert_allclose(client.predict(RECORDS, **parameters), expected, rtol=1e-6)
    alone = [client.predict([each], **parameters)[0] for each in RECORDS]
    np.testing.assert_allclose(alone, expected, rtol=1e-6)
    assert client.handler.examples


@pytest.mark.filterwarnings("ignore:.*Saving model in the UBJSON")
@pytest.mark.parametrize(
    ("library", "name"),
    [
        *(("xgboost", f"model.{end}") for end in ("json", "ubj", "bst", "xgb", "pkl", "skops")),
        *(("lightgbm", f"model.{end}") for end in ("txt", "lgb", "bst", "pkl", "skops")),
    ],
)
def test_a_booster_with_categories(tmp_path, library, name):
    booster = booster_of(estimator(library).fit(FRAME, CLASSES))
    save(booster, tmp_path / name)
    assert choose(tmp_path, "it").class_name == "SklearnModel"
    assert library in modules_for(tmp_path / name)
    asked = xgboost.DMatrix(ASKED, enable_categorical=True) if library == "xgboost" else ASKED
    assert_answers(Client(SklearnModel, tmp_path), booster.predict(asked))


@pytest.mark.parametrize(
    ("library", "name"),
    [
        *(("xgboost", name) for name in ("a.json", "a.ubj", "a.pkl", "a.skops")),
        *(("lightgbm", name) for name in ("a.pkl", "a.skops")),
    ],
)
def test_an_estimator_with_categories(tmp_path, library, name):
    model = estimator(library).fit(FRAME, CLASSES)
    client = Client(SklearnModel, save(model, tmp_path / name))
    assert_answers(client, model.predict(ASKED))
    assert_answers(client, model.predict_proba(ASKED), method="predict_proba")


def after_scaling(model):
    steps = make_column_transformer((StandardScaler(), ["unit price"]), remainder="passthrough")
    return make_pipeline(steps.set_output(transform="pandas"), model)


@pytest.mark.parametrize("library", ["xgboost", "lightgbm"])
@pytest.mark.parametrize("wrap", [after_scaling, lambda model: GridSearchCV(model, {}, cv=2)])
def test_categories_reach_a_booster_inside_another_model(tmp_path, library, wrap):
    model = wrap(estimator(library)).fit(FRAME, CLASSES)
    client = Client(SklearnModel, save_pickle(tmp_path, model))
    assert_answers(client, model.predict_proba(ASKED), method="predict_proba")


@pytest.mark.parametrize("library", ["xgboost", "lightgbm"])
def test_rows_without_names(tmp_path, library):
    model = estimator(library).fit(*numbers())
    client = Client(SklearnModel, save_pickle(tmp_path, model))
    assert client.predict(ROWS) == model.predict(np.array(ROWS)).tolist()
    for item, reason in [([1, 2], "takes 3 values.* has 2"), ([1, 2, "x"], "2 takes a number")]:
        with pytest.raises(RequestError, match=reason) as caught:
            client.predict([item])
        assert caught.value.status == 400


def test_a_new_category_is_treated_as_its_library_treats_it(tmp_path):
    new, missing = {**RECORDS[0], "colour": "pink"}, RECORDS[0]
    save_pickle(tmp_path, estimator("xgboost").fit(FRAME, CLASSES))
    with pytest.raises(RequestError, match='"colour" has no category "pink"'):
        Client(SklearnModel, tmp_path).predict([new])
    client = Client(SklearnModel, save_pickle(tmp_path, estimator("lightgbm").fit(FRAME, CLASSES)))
    first, second = client.predict([new, missing], method="predict_proba")
    assert first == second
    with pytest.raises(RequestError, match='"colour" takes text'):
        client.predict([{**new, "colour": 2}])


def test_categories_that_xgboost_did_not_save_are_sent_as_codes(tmp_path, caplog):
    rows = np.c_[FRAME["unit price"], FRAME["colour"].cat.codes]
    model = estimator("xgboost").set_params(feature_types=["q", "c"]).fit(rows, CLASSES)
    client = Client(SklearnModel, save(model, tmp_path / "model.json"))
    assert "must send their codes" in caplog.text
    assert client.predict(rows[:9].tolist()) == model.predict(rows[:9]).tolist()


def test_category_names_that_xgboost_cuts_off_are_never_guessed(tmp_path):
    frame = FRAME.assign(colour=FRAME["colour"].cat.rename_categories(["blé", "green", "red"]))
    client = Client(SklearnModel, save_pickle(tmp_path, estimator("xgboost").fit(frame, CLASSES)))
    with pytest.raises(RequestError, match='"colour" takes a number'):
        client.predict(RECORDS[3:4])


def test_ordered_categories_need_their_columns_named(tmp_path):
    frame = FRAME.assign(size=FRAME["size"].cat.as_ordered())
    booster = estimator("lightgbm").fit(frame, CLASSES).booster_
    with pytest.raises(SetupError, match=r"2 columns of pandas categories.*`categorical`"):
        Client(SklearnModel, save(booster, tmp_path / "model.txt"))
    client = Client(SklearnModel, tmp_path, options={"categorical": ["size", "colour"]})
    assert_answers(client, booster.predict(ASKED.assign(size=ASKED["size"].cat.as_ordered())))


def test_early_stopping_holds_for_an_estimator_in_xgboosts_format(tmp_path):
    rows, classes = numbers()
    model = xgboost.XGBRegressor(early_stopping_rounds=3, n_jobs=1)
    model.fit(rows, classes, eval_set=[(rows, classes[::-1])], verbose=False)
    answers = Client(SklearnModel, save(model, tmp_path / "model.json")).predict(ROWS)
    assert answers == pytest.approx(model.predict(ROWS).tolist())


@pytest.mark.parametrize("start", [b"", b"\xef\xbb\xbf"])
@pytest.mark.parametrize(("library", "name"), [("lightgbm", "a.txt"), ("xgboost", "a.json")])
def test_a_file_that_windows_rewrote(tmp_path, library, name, start):
    path = tmp_path / name
    save(booster_of(estimator(library).fit(FRAME, CLASSES)), path)
    expected = Client(SklearnModel, tmp_path).predict(RECORDS)
    path.write_bytes(start + path.read_bytes().replace(b"\n", b"\r\n"))
    assert Client(SklearnModel, tmp_path).predict(RECORDS) == expected


@pytest.mark.parametrize("kept", [0, 0.1, 0.6, 0.97])
@pytest.mark.parametrize(
    ("library", "name"),
    [
        ("xgboost", "model.json"),
        ("xgboost", "a.ubj"),
        ("lightgbm", "a.lgb"),
        ("xgboost", "a.skops"),
    ],
)
def test_a_cut_file_is_refused(tmp_path, library, name, kept):
    path = tmp_path / name
    save(booster_of(estimator(library).fit(*numbers())), path)
    path.write_bytes(path.read_bytes()[: int(path.stat().st_size * kept)])
    with pytest.raises(SetupError, match=f"{name} cannot be loaded.*damaged|holds no"):
        Client(SklearnModel, tmp_path)


@pytest.mark.parametrize("library", ["xgboost", "lightgbm"])
def test_an_unfitted_estimator_is_refused(tmp_path, library):
    with pytest.raises(SetupError, match="not fitted"):
        Client(SklearnModel, save_pickle(tmp_path, estimator(library)))


def test_threads_follow_the_setting(tmp_path, monkeypatch):
    save_pickle(tmp_path, estimator("xgboost").fit(*numbers()))
    monkeypatch.setattr("os.environ", {})
    model = Client(SklearnModel, tmp_path, threads=3).handler.model
    assert '"nthread":"3"' in model.get_booster().save_config()


def test_a_skops_file_is_code_only_if_it_has_types_that_skops_does_not_trust(tmp_path):
    folder = save(estimator("xgboost").fit(*numbers()), tmp_path / "a.skops")
    assert catalog.files_that_run_code(folder, catalog.choose(folder, "it")) == []
    model = make_pipeline(FunctionTransformer(np.sort), classifier()).fit(*numbers())
    save(model, tmp_path / "a.skops")
    assert catalog.files_that_run_code(folder, catalog.choose(folder, "it")) == [folder / "a.skops"]
    assert Client(SklearnModel, folder).predict(ROWS) == model.predict(ROWS).tolist()


def test_an_mlflow_folder_packs_and_serves_on_torchserve(tmp_path):
    model = estimator("lightgbm").fit(FRAME, CLASSES)
    folder = save_pickle(tmp_path / "saved", model, "model.pkl")
    (folder / "MLmodel").write_text("flavors:\n  sklearn:\n    pickled_model: model.pkl\n")
    (folder / "input_example.json").write_text(FRAME[:1].to_json(orient="split"))
    with serve(pack(folder, tmp_path), host="torchserve") as server:
        assert server.predict(RECORDS) == model.predict(ASKED).tolist()


def test_an_extra_key_is_blamed_and_not_a_name_with_a_space(tmp_path):
    client = Client(
        SklearnModel, save(estimator("lightgbm").fit(FRAME, CLASSES), tmp_path / "a.pkl")
    )
    with pytest.raises(RequestError, match='unknown column "id"'):
        client.predict([{**RECORDS[0], "id": 7}])
