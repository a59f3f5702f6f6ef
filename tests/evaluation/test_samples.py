import csv
import io
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from support.projects import write_tree
from surehand.core.errors import SetupError
from surehand.evaluation import samples
from surehand.evaluation.samples import read_samples

ENCODINGS = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be"]


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    folder = tmp_path_factory.mktemp("samples")

    def read(content, name="samples.txt", *column):
        (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return [sample.item for sample in read_samples(folder / name, *column)]

    return read


@pytest.mark.parametrize(
    ("name", "content", "items"),
    [
        ("a.txt", "good\n\n  \nbad\ngood", ["good", "bad"]),
        ("a.txt", "good\t1\nbad\t0\n", ["good\t1", "bad\t0"]),
        ("a.tsv", '"a\t""b"""\t1\n"c" d\t0', ['a\t"b"', '"c" d']),
        ("a.tsv", "Sentence \tlabel\ngood\tyes\nbad\tno", ["good", "bad"]),
        ("a.tsv", "Satz\tid\tNote\ngut\ta\t1.5\nschlecht\tb\t-2", ["gut", "schlecht"]),
        ("a.tsv", "good\tyes\nbad\tno\ntext\tno", ["good", "bad", "text"]),
        ("a.tsv", "good\t\nbad\t0", ["good", "bad"]),
        ("a.tsv", "label\tText\n1\tgood\n0\tbad", ["good", "bad"]),
        ("a.tsv", '"two\r\n\r\nlines"\t1\r\nbad\t0', ["two\n\nlines", "bad"]),
        ("a.tsv", '"opens\t1\nbad\t0\ncloses"\t1', ['"opens', "bad", 'closes"']),
        ("a.tsv", "why so\tquestion\nit is\tfact\nhow\tquestion", ["why so", "it is", "how"]),
        ("a.tsv", "a, b\nc, d", ["a, b", "c, d"]),
        ("a.tsv", "a cat\teine kleine Katze\na dog\tein Hund", ["a cat", "a dog"]),
        ("a.csv", "Export\n\nID;TEXT\n1;a, b\n;\n2;c, d\nID;TEXT\n3;", ["a, b", "c, d"]),
        ("a.csv", 'text,label\n"a, b\nc",pos\nd e,neg', ["a, b\nc", "d e"]),
        ("a.csv", '"a, b",1\nc d,0', ["a, b", "c d"]),
        ("a.csv", "text\na, b\nc, d", ["a, b", "c, d"]),
        ("a.csv", "a, b\nc", ["a, b", "c"]),
        ("a.TSV", "good\t1\nbad\t0\n", ["good", "bad"]),
        ("a.txt", '"quoted"\n12\n[sic] no', ['"quoted"', "12", "[sic] no"]),
        ("a.txt", "a\u2028b\x0cc\nd", ["a\u2028b\x0cc", "d"]),
        ("a.txt", '{"text": "a"}\n["a", "b"]\n"c"', [{"text": "a"}, ["a", "b"], "c"]),
    ],
)
def test_what_a_line_means(read, name, content, items):
    assert read(content, name) == items


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", "same\nsame\n", "two different items"),
        ("a.txt", b"caf\xe9\nth\xe9", "Save it as UTF-8"),
        ("a.jsonl", '"a"\r\n\r\nb\r\n', "line 3"),
        ("a.txt", '{"text": "a"}\n{"text": ', "line 2"),
        ("a.json", '[\n  "a",\n  "b"\n]', "one whole item on each line"),
        ("a.jsonl", "[" * 100_000, "nested"),
        ("a.tsv", "1\tgood\n0\tbad", "labels or ids.*--column"),
        ("a.tsv", "positive\ta good film\nnegative\ta bad film", "labels or ids"),
        ("a.tsv", "very good\t好\nbad\t差\nvery good\t棒\nbad\t烂", "labels or ids"),
        ("a.csv", "Note;Satz\n1;gut\n2;schlecht", 'first row is: "Note", "Satz"'),
        ("a.csv", 'text,label\n"a\nb",1\ngood, really,1', "line 4.*double quotes"),
        ("a.csv", "Good film, I liked it\nToo long, and dull", "one text.*or several columns"),
        ("a.tsv", "Date\tComment\n2026-01-02 10:00\tgood\n2026-01-03 11:00\tbad", "labels or ids"),
        ("a.csv", "Name;Comment\nAl Po;It was good\nBo Li;It was bad", "labels or ids"),
    ],
    ids=range(14),
)
def test_a_bad_file_names_the_cause(read, name, content, message):
    with pytest.raises(SetupError, match=message):
        read(content, name)


def test_a_column_is_chosen_by_its_title_or_number(read):
    table = "Note;Satz;text\n1;gut;good\n2;schlecht;bad"
    assert read(table, "a.csv", "satz") == read(table, "a.txt", "2") == ["gut", "schlecht"]
    assert read("1\tgood\n0\tbad", "a.tsv", "2") == ["good", "bad"]
    for column in ("Wort", "0", "4"):
        with pytest.raises(SetupError, match=f'no column "{column}"'):
            read(table, "a.csv", column)
    with pytest.raises(SetupError, match="is for a table"):
        read('"a"\n"b"', "a.jsonl", "1")


@given(
    st.lists(st.text("ab é\"',;|\t\n", min_size=1).filter(str.strip), min_size=2, unique=True),
    st.permutations(["id", "label", "text"]),
    st.sampled_from([str.lower, str.title, str.upper]),
    st.sampled_from([("a.tsv", "\t"), ("a.csv", ","), ("a.csv", ";"), ("a.csv", "\t")]),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    st.sampled_from(["\n", "\r\n"]),
    st.sampled_from(ENCODINGS),
)
def test_texts_come_back_however_a_table_was_saved(
    read, texts, titles, case, kind, quoting, ending, encoding
):
    file = io.StringIO()
    writer = csv.DictWriter(file, titles, delimiter=kind[1], quoting=quoting, lineterminator=ending)
    writer.writerow({title: case(title) for title in titles})
    writer.writerows({"id": n, "label": n % 2, "text": text} for n, text in enumerate(texts))
    assert read(file.getvalue().encode(encoding), kind[0]) == texts


def test_limits(read, monkeypatch):
    monkeypatch.setattr(samples, "MAX_ITEMS", 2)
    monkeypatch.setattr(samples, "MAX_BYTES", 10)
    assert read("a\nb\nc") == ["a", "b"]
    with pytest.raises(SetupError, match="over 10 bytes"):
        read("a\nb\n" * 3)


@given(
    st.lists(
        st.text() | st.dictionaries(st.text(), st.integers()), min_size=2, unique_by=json.dumps
    ),
    st.sampled_from(ENCODINGS),
    st.sampled_from(["\n", "\r\n", "\r", "\n\n"]),
)
def test_json_lines_come_back_however_they_were_saved(read, items, encoding, ending):
    assert read(ending.join(map(json.dumps, items)).encode(encoding), "a.jsonl") == items


@given(
    st.binary() | st.text('[]{}",:1a\\\t\r\n ').map(str.encode),
    st.sampled_from(["a", "a.jsonl", "a.csv", "a.tsv"]),
)
def test_any_file_gives_items_or_a_clear_error(read, content, name):
    try:
        outcome = read(content, name)
    except SetupError as error:
        outcome = str(error)
    assert name in outcome if isinstance(outcome, str) else len(outcome) >= 2


def test_a_folder_gives_each_different_file_once_but_no_hidden_one(tmp_path):
    files = {"b/2.jpg": b"\xff2", "a/1.jpg": b"\xff1", "a/copy.jpg": b"\xff1"}
    hidden = {".DS_Store": "3", ".git/config": "4", "a/Thumbs.db": "5"}
    found = read_samples(write_tree(tmp_path, files | hidden))
    assert [each.item for each in found] == [b"\xff1", b"\xff2"]
    assert all(files[each.file] == each.item for each in found)


@pytest.mark.parametrize(("limit", "value"), [("MAX_ITEMS", 10), ("MAX_FOLDER_BYTES", 35)])
def test_of_a_large_folder_files_from_all_over_it_are_read(limit, value, tmp_path, monkeypatch):
    files = {f"{kind}/{number}": f"{kind}{number}" for kind in "ab" for number in range(10, 40)}
    monkeypatch.setattr(samples, limit, value)
    found = read_samples(write_tree(tmp_path, files))
    assert len(found) == {"MAX_ITEMS": 10, "MAX_FOLDER_BYTES": 11}[limit]
    assert {each.file[0] for each in found} == {"a", "b"}


@pytest.mark.parametrize(
    ("files", "column", "message"),
    [
        ({"a": "1", "b": "1"}, None, "at least two different files"),
        ({"a": "1", "b": "2"}, "text", "is a folder"),
        ({"a": "1", "film.mp4": "2" * 11}, None, "film.mp4 is over 10 bytes"),
    ],
)
def test_a_folder_that_cannot_be_used_is_refused(files, column, message, tmp_path, monkeypatch):
    monkeypatch.setattr(samples, "MAX_BYTES", 10)
    with pytest.raises(SetupError, match=message):
        read_samples(write_tree(tmp_path, files), column)
