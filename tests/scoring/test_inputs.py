import csv
import io
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from support.projects import write_tree
from surehand.core.errors import SetupError
from surehand.scoring import rows as rows_module
from surehand.scoring.columns import find_columns
from surehand.scoring.inputs import open_input

EMPTY = "!line 6 has only empty cells"
ENCODINGS = ["utf-8", "utf-8-sig", "utf-16"]


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    folder = tmp_path_factory.mktemp("inputs")

    def read(content, name="a.csv", column="text", has_header=True):
        """Return each row's cell, or its error after a "!"."""
        write_tree(folder, {name: content})
        names = [column] if column else []
        source = open_input(folder / name, names, has_header)
        columns, rows = find_columns(source, names), list(source.rows())
        assert len(rows) == source.count
        assert all(len(source.cells(row)) == len(source.titles) for row in rows)
        return [
            f"!{row.error}" if row.error else row.value[columns[0].at] if columns else row.value
            for row in rows
        ]

    return read


@pytest.mark.parametrize(
    ("name", "content", "cells"),
    [
        ("a.csv", "text\na, b\nc; d\te\n\nNA\n007\n\n\n", ["a, b", "c; d\te", "", "NA", "007"]),
        ("a.csv", 'text\n"a, ""b""\nc"\n"Wow" he said', ['a, "b"\nc', '"Wow" he said']),
        ("a.csv", "sep=|\r\nid,a|Text\r\n1|a,b\r\n", ["a,b"]),
        ("a.csv", "\n;;\nprice, net, EUR;  TEXT \n1,5;a\n\n;\n2;b\n;\n;\n", ["a", EMPTY, "b"]),
        ("a.csv", "id,text\n1,a\n\ufeffid,text\n2,b,\n", ["a", "b"]),
        ("a.csv", '"long\ntitle",text\n1,a', ["a"]),
        ("a.csv", f"id,text\n1,{'a' * 200_000}", ["a" * 200_000]),
        ("a.csv", "id,id,text\n", []),
        ("a.csv", 'id, text\n1, "a, b"\n2, c', ["a, b", "c"]),
        ("a.tsv", 'text\tn\n"opens\t1\nb\t0\ncloses"\t1', ['"opens', "b", 'closes"']),
        ("a.tsv", 'text\tn\n"two\nlines"\t1\n"open\t2\nc\t3', ["two\nlines", '"open', "c"]),
        ("a.TXT", "n\ttext\r\n1\té\r\n".encode("utf-16"), ["é"]),
    ],
    ids=range(12),
)
def test_what_a_table_holds(read, name, content, cells):
    assert read(content, name) == cells


@pytest.mark.parametrize(
    ("row", "error"),
    [
        (b"2,b, really,x", "line 3 has 4 cells"),
        (b"2,b", "line 3 has 2 cells"),
        (b'2,"b,x', "line 3 has a stray or unclosed quote"),
        (b'2,"b" c,x', "line 3 has a stray or unclosed quote"),
        (b"2,caf\xe9,x", "line 3 is not in the UTF-8"),
    ],
)
def test_a_bad_row_fails_alone(read, row, error):
    first, bad, *rest = read(b'id,text,tag\n1,a,x\n%b\n3,c,x\n4,"d\ne",x\n' % row)
    assert [first, *rest] == ["a", "c", "d\ne"]
    assert bad.startswith(f"!{error}")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "", "is empty"),
        ("a.csv", "good,1\nbad,0", 'no column "text".*"good", "1".*--no-header'),
        ("a.csv", "Export\nid,text\n1,a", "remove any lines above"),
        ("a.csv", "Text,TEXT\na,b", "2 columns titled"),
        ("a.csv", 'text\na\n"b\nc\nd', "line 3: a quote is not closed.*txt"),
        ("a.csv", 'id,text\n1,"a\nb\n2,c', "line 2: a quote is not closed"),
        ("a.csv", b"caf\xe9,text\n1,a", "Save it as UTF-8"),
        ("a.csv", "text\na".encode("utf-16")[:-1], "not valid utf-16"),
        ("a.csv", b"PK\x03\x04abc", "workbook"),
        ("a.csv.gz", b"\x1f\x8babc", "gzip"),
        ("a.xml", "<a/>", "Cannot tell"),
        ("a.parquet", "text\na", "is not Parquet"),
        ("a.json", '[\n{"text": "a"}\n]', "one JSON document"),
        ("a.json", '[{"text": "a"}]', "one JSON document"),
    ],
)
def test_a_bad_file_names_the_cause(read, name, content, message):
    with pytest.raises(SetupError, match=message):
        read(content, name)


def test_a_missing_column_lists_the_real_ones(read):
    with pytest.raises(SetupError, match=r'no column "id,text".*repeat --column'):
        read("id,text\n1,a", column="id,text")
    with pytest.raises(SetupError, match=r'columns are "a"\.'):
        read('{"a": 1}\n{"a', "a.jsonl", "b")


def test_a_file_without_titles_has_numbered_columns(read):
    assert read("1;a, b\n2;c", column="2", has_header=False) == ["a, b", "c"]
    assert read("a, b\nc\nd", column="1", has_header=False) == ["a, b", "c", "d"]


def test_lines(read, monkeypatch):
    assert read("a\tb\r\n\r\nc\u2028d\n \n", "a.txt", None) == ["a\tb", "", "c\u2028d"]
    first, bad, last = read('{"a": 1}\n\n{"a": \n"b"', "a.jsonl", None)
    assert (first, last) == ({"a": 1}, "b")
    assert bad.startswith("!line 3: not valid JSON")
    monkeypatch.setattr(rows_module, "MAX_ROW_SIZE", 10)
    with pytest.raises(SetupError, match="over 10 characters"):
        read("a" * 20, "a.txt", None)


def test_a_folder_gives_its_media_in_order(tmp_path):
    names = ["b.PNG", "a/2.wav", "a/10.jpg", ".hidden.png", "Thumbs.db", "__MACOSX/b.png"]
    write_tree(tmp_path, {name: name for name in names})
    (tmp_path / "a/up").symlink_to(tmp_path)
    source = open_input(tmp_path, [])
    assert [source.read(row) for row in source.rows()] == [b"a/10.jpg", b"a/2.wav", b"b.PNG"]
    assert source.skipped == 1


def test_parquet_cells_are_plain_values(tmp_path):
    table = pa.table({"day": pa.array([0, None], pa.date32()), "row": [[1.5], []]})
    pq.write_table(table, tmp_path / "a.parquet", row_group_size=1)
    source = open_input(tmp_path / "a.parquet", [])
    assert [source.cells(row) for row in source.rows()] == [["1970-01-01", [1.5]], [None, []]]


@given(
    st.lists(st.text("ab é\"',;|\t\n=")).filter(lambda texts: not texts or "a" in texts[-1]),
    st.sampled_from([["text"], ["id", "text"], ["text", "id", "a, b; c"]]),
    st.sampled_from([str.lower, str.upper, " {} ".format]),
    st.sampled_from(",;|"),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    st.sampled_from(["\n", "\r\n"]),
    st.sampled_from(ENCODINGS),
)
def test_texts_come_back_however_a_table_was_saved(
    read, texts, titles, spelling, delimiter, quoting, ending, encoding
):
    file = io.StringIO()
    how = {"delimiter": delimiter, "quoting": quoting, "lineterminator": ending}
    writer = csv.DictWriter(file, titles, extrasaction="ignore", **how)
    writer.writerow({title: spelling(title) for title in titles})
    writer.writerows({"id": number, "text": text} for number, text in enumerate(texts))
    assert read(file.getvalue().encode(encoding)) == texts


@given(
    st.lists(st.text() | st.dictionaries(st.text(), st.integers())),
    st.sampled_from(ENCODINGS),
    st.sampled_from(["\n", "\r\n", "\n\n"]),
)
def test_json_lines_come_back_however_they_were_saved(read, items, encoding, ending):
    assert read(ending.join(map(json.dumps, items)).encode(encoding), "a.jsonl", None) == items


@given(
    st.binary() | st.text('[]{}",;:1a\\\t\r\n\0 ').map(str.encode),
    st.sampled_from(["a.txt", "a.jsonl", "a.csv", "a.tsv", "a.parquet"]),
)
def test_any_file_gives_rows_or_a_clear_error(read, content, name):
    try:
        outcome = read(content, name, None)
    except SetupError as error:
        outcome = str(error)
    assert name in outcome if isinstance(outcome, str) else len(outcome) <= len(content)
