"""What a handler gets for a row, by its annotation."""

from dataclasses import dataclass
from typing import Any, Optional

import numpy as np
import pandas as pd
import pytest
from pydantic import BaseModel
from sklearn.compose import make_column_transformer
from sklearn.linear_model import LinearRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder
from typing_extensions import TypedDict

from support.projects import write_tree
from support.tabular_models import save_pickle
from surehand import Handler, SklearnModel
from surehand.core.engine.loading import Loader, ModelSpec
from surehand.core.engine.model_info import model_info_of
from surehand.core.errors import InvalidInput, SetupError
from surehand.core.model_config import ModelConfig
from surehand.core.schema.answers import to_jsonable
from surehand.models.huggingface.classifiers import TextOrPair
from surehand.scoring.columns import find_columns
from surehand.scoring.inputs import open_input
from surehand.scoring.items import ItemMaker


class Question(TypedDict):
    question: str
    context: str


@dataclass
class House:
    zip: str
    area: Optional[float]


class Flags(BaseModel):
    zip: str = ""
    sold: Optional[bool] = None


TEXT_OR_PAIR = str | tuple[str, str] | TextOrPair


@pytest.fixture
def items(tmp_path):
    def items(annotation, content, *columns, name="a.csv", sample=()):
        class Echo(Handler):
            examples = sample

            def predict(self, items: list[annotation]):
                return items

        engine = Loader(ModelSpec(lambda: Echo, tmp_path, ModelConfig({"device": "cpu"}))).engine()
        source = open_input(write_tree(tmp_path, {name: content}) / name.split("/")[0], columns)
        maker = ItemMaker(source, find_columns(source, columns), model_info_of(engine))

        def outcome(row):
            try:
                item = to_jsonable(engine.signature.validate_item(maker.item(row)))
            except InvalidInput as error:
                return f"!{error}"
            return item.tolist() if isinstance(item, np.ndarray) else item

        return list(map(outcome, source.rows()))

    return items


@pytest.mark.parametrize(
    ("annotation", "content", "columns", "expected"),
    [
        (str, "id,Text\n1,007\n2,NA\n3,12\n4,", [], ["007", "NA", "12", ""]),
        (Any, "id,text\n1,12\n2,13", [], ["12", "13"]),
        (float, "x\n1.5\n-2", [], [1.5, -2.0]),
        (float, "id;x\n1;1,5\n2;1,234", ["x"], [1.5, 1.234]),
        (list[float], "a,b\n1,2.5", [], [[1.0, 2.5]]),
        (list[str], "a,b\n1,2.5", ["b", "a"], [["2.5", "1"]]),
        (tuple[str, int], "a,b\n1,2", [], [["1", 2]]),
        (np.ndarray, ",0,1\n0,1,2.5", [], [[1.0, 2.5]]),
        (np.ndarray, 'id,row\n0,"[1, 2]"', ["row"], [[1, 2]]),
        (dict, "a,b,c\n1.5,007,x\n,12,NA", [], [[1.5, "007", "x"], [None, "12", "NA"]]),
        (dict, "a,b\n1,2", ["a"], [[1]]),
        (dict, 'a,b\n"{""k"": 5}",2', ["a"], [[5]]),
        (dict[str, str], "a,b\n1,2", [], [["1", "2"]]),
        (House, "AREA;Zip\n1,5;12345\n;23456", [], [["12345", 1.5], ["23456", None]]),
        (Flags, "zip,sold\n12345,TRUE\n23456,", [], [["12345", True], ["23456", None]]),
        (Question, "F,K\nwho,me", ["question=F", "context=K"], [["who", "me"]]),
        (Question, "Question,Context\nwho,me", [], [["who", "me"]]),
        (TEXT_OR_PAIR, "text,other\na,b", [], ["a"]),
    ],
)
def test_a_row_of_csv(items, annotation, content, columns, expected):
    found = items(annotation, content, *columns)
    values = [list(each.values()) if isinstance(each, dict) else each for each in found]
    assert repr(values) == repr(expected)  # So that 1 differs from 1.0.


def test_two_columns_are_both_scored(items):
    assert items(TEXT_OR_PAIR, "text,other\na,b", "text", "other") == [["a", "b"]]
    pair = items(TEXT_OR_PAIR, "text,text_pair\na,b", "text_pair", "text")
    assert pair == [{"text": "a", "text_pair": "b"}]


def test_an_example_gives_the_types_that_an_annotation_lacks(items):
    sample = [{"zip": "75001", "area": 1.0}]
    assert items(dict, "ZIP,area\n12345,7", sample=sample) == [{"zip": "12345", "area": 7}]


def test_a_doubtful_number_fails_its_row(items):
    doubtful, whole, word = items(float, "id;x\n1;1,234\n2;7\n3;many", "x")
    assert "decimal comma or a thousands separator" in doubtful
    assert (whole, word) == (7, '!the column "x" holds numbers, not "many"')
    assert items(dict, "x\n1\n$2\n3")[1:] == ['!the column "x" holds numbers, not "$2"', {"x": 3}]
    assert items(dict, "x\n1\na\nb")[0] == {"x": "1"}


def test_a_sheets_decimal_commas_hold_for_all_its_columns(items):
    thousands, decimal = items(list[float], "a;b\n1,5;1.234\n2,5;1,234")
    assert ("thousands separator" in thousands, decimal) == (True, [2.5, 1.234])


def test_the_index_that_pandas_saved_is_no_value(items, tmp_path):
    frame = pd.DataFrame({"a": [1.5], "b": [2.5]}, index=["7"])
    assert items(list[float], frame.to_parquet(), name="a.parquet") == [[1.5, 2.5]]
    assert items(list[float], "Unnamed: 0,a,b\n7,1.5,2.5") == [[1.5, 2.5]]


def test_a_scikit_learn_model_gets_the_columns_that_it_names(tmp_path):
    frame = pd.DataFrame({"zip": ["75001", "10115"], "floor_area": [1.0, 2.0]})
    steps = make_column_transformer((OneHotEncoder(), ["zip"]), remainder="passthrough")
    save_pickle(tmp_path, make_pipeline(steps, LinearRegression()).fit(frame, [1, 2]))
    engine = Loader(ModelSpec(lambda: SklearnModel, tmp_path, ModelConfig({}))).engine()

    def first_item(content, has_header=True):
        source = open_input(write_tree(tmp_path, {"a.csv": content}) / "a.csv", [], has_header)
        return ItemMaker(source, [], model_info_of(engine)).item(next(source.rows()))

    assert first_item("id,Floor area,ZIP\n7,2,10115") == {"zip": "10115", "floor_area": 2}
    assert first_item("10115,2\n75001,1", has_header=False) == ["10115", 2]
    with pytest.raises(SetupError, match=r'needs the column "floor_area".*KEY=NAME'):
        first_item("area,zip\n2,10115")


def test_json_lines(items):
    lines = '{"id": 1, "text": "a"}\n"b"\n{"id": 2}'
    assert items(str, lines, name="a.jsonl") == ["a", "b", '!the line has no key "text"']
    assert items(Any, lines, name="a.jsonl") == [{"id": 1, "text": "a"}, "b", {"id": 2}]
    assert items(int, lines, "ID", name="a.jsonl") == [1, '!the line has no key "id"', 2]


def test_a_model_of_texts_is_not_given_images(items):
    with pytest.raises(SetupError, match=r"takes text, and .* holds images"):
        items(str, "", name="photos/a.png")


def test_a_cell_is_not_opened(items, tmp_path):
    (error,) = items(bytes, f"file\n{tmp_path / 'a.csv'}", "file")
    assert "paths and URLs are never opened" in error


@pytest.mark.parametrize(
    ("annotation", "content", "columns", "message"),
    [
        (str, "A good film\nA bad film", [], "Give --column.*--no-header"),
        (str, "question,review\na,b", [], "Give --column"),
        (list[float], "1.5,2\n3,4", [], "--no-header"),
        (str, "a,b\n1,2", ["a", "b"], "Give one --column"),
    ],
)
def test_an_unclear_choice_is_refused(items, annotation, content, columns, message):
    with pytest.raises(SetupError, match=message):
        items(annotation, content, *columns)
