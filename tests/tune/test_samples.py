import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from surehand.core.errors import SetupError
from surehand.tune import samples
from surehand.tune.samples import read_samples

ENCODINGS = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be"]


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    folder = tmp_path_factory.mktemp("samples")

    def read(content, name="samples.txt"):
        (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return [sample.item for sample in read_samples(folder / name)]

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
    ],
    ids=range(6),
)
def test_a_bad_file_names_the_cause(read, name, content, message):
    with pytest.raises(SetupError, match=message):
        read(content, name)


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
    st.binary() | st.text('[]{}",:1a\\\t\r\n ').map(str.encode), st.sampled_from(["a", "a.jsonl"])
)
def test_any_file_gives_items_or_a_clear_error(read, content, name):
    try:
        outcome = read(content, name)
    except SetupError as error:
        outcome = str(error)
    assert name in outcome if isinstance(outcome, str) else len(outcome) >= 2
