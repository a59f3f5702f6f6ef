import csv
import io
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from support.projects import write_tree
from surehand.scoring.inputs import open_input
from surehand.scoring.outputs import write_csv, write_parquet

FAILED = {"error": "no", "code": "invalid_input"}


def written(write, path, answers):
    results = [each if each is FAILED else {"answer": each} for each in answers]
    file = io.BytesIO()
    write(file, open_input(path, []), lambda: ((each, 1) for each in results))
    if write is write_parquet:
        return pq.read_table(io.BytesIO(file.getvalue()))
    return list(csv.reader(io.StringIO(file.getvalue().decode("utf-8-sig"), newline="")))


def test_added_columns_suit_every_answer_and_clash_with_no_title(tmp_path):
    write_tree(tmp_path, {"a.csv": "Error;answer_a\n1;x\n2;y;extra\n3;z"})
    assert written(write_csv, tmp_path / "a.csv", [FAILED, {"a": 1}, {"b": [2]}]) == [
        ["Error", "answer_a", "answer_a_2", "answer_b", "error_2", "code"],
        ["1", "x", "", "", "no", "invalid_input"],
        ["2", "y;extra", "1", "", "", ""],
        ["3", "z", "", "[2]", "", ""],
    ]
    mixed = written(write_csv, tmp_path / "a.csv", [{"a": 1}, "b", None])
    assert [row[2] for row in mixed] == ["answer", '{"a":1}', "b", ""]


@pytest.mark.parametrize("text", ["=1+1", "+49 30", "-2+3", "@SUM(A1)", " =A1", "\tx", "\uff1d1"])
def test_text_stays_text_in_a_spreadsheet(tmp_path, text):
    write_tree(tmp_path, {"a.jsonl": json.dumps({text: text, "n": "-1.5"})})
    titles, row = written(write_csv, tmp_path / "a.jsonl", [{"a": text, "b": -2e-9}])
    assert titles[0] == f"'{text}"
    assert row[:4] == [f"'{text}", "-1.5", f"'{text}", "-2e-09"]


def test_parquet_keeps_its_types_and_gains_typed_columns(tmp_path):
    count = 2500
    table = pa.table({"at": pa.array(range(count), pa.timestamp("ns")), "text": ["=a"] * count})
    pq.write_table(table, tmp_path / "a.parquet", row_group_size=700)
    answers = [FAILED, *({"n": n, "vector": [n, 0.5]} for n in range(1, count))]
    result = written(write_parquet, tmp_path / "a.parquet", answers)
    assert result.select(["at", "text"]) == table
    assert result["answer_n"].to_pylist() == [None, *range(1, count)]
    assert result["answer_vector"].type == pa.list_(pa.float64())


VALUES = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats(allow_nan=False, allow_infinity=False)
    | st.text("ab"),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.just("k"), inner),
    max_leaves=4,
)


@settings(max_examples=60)
@given(st.lists(VALUES, max_size=4))
def test_parquet_holds_answers_of_any_shapes(tmp_path, values):
    write_tree(tmp_path, {"a.txt": "a\n" * len(values)})
    table = written(write_parquet, tmp_path / "a.txt", [{"v": each} for each in values])
    assert table.num_rows == len(values)
    for value, row in zip(values, table.to_pylist()):
        assert row["answer_v"] == value or json.loads(row["answer_v"]) == value
