"""The readers against the real `java.util.Properties`, and the Gson in TorchServe's jar."""

import base64
import json
import subprocess
from pathlib import Path

import pytest
from check.samples import JAR, QUICK_JVM
from hypothesis import example, given, settings
from hypothesis import strategies as st

from surehand.torchserve_files.gson import BadJson, parse_json
from surehand.torchserve_files.location import Location, SourceFile
from surehand.torchserve_files.properties import BadEscape, parse_properties


def texts_of(*pieces):
    return st.lists(st.sampled_from(pieces), max_size=24).map("".join)


PROPERTIES = texts_of(
    *'ab=: \t\f\r\n#!\\\\u"\xe9\x85\xa0\x0b', "\r\n", "\\\n", "\\\r\n", "\\u00e9", "\\ud83d", "\\n"
)
_WORDS = st.sampled_from(
    ['"a"', "'b'", "c", "1", "-2.5", "TRUE", "null", r'"\n\u00e9"', "01", '""']
)
_GAPS = st.sampled_from(["", "", "", " ", "\n", "/*x*/", "#x\n", "//x\n"])
_MARKS = st.sampled_from([":", ":", "=", "=>"])
_NEARLY_JSON = st.recursive(
    _WORDS,
    lambda inner: st.one_of(
        st.lists(st.tuples(_GAPS, _WORDS, _MARKS, _GAPS, inner).map("".join), max_size=3).map(
            lambda parts: "{" + ",".join(parts) + "}"
        ),
        st.lists(inner | _GAPS, max_size=3).map(lambda parts: "[" + ";".join(parts) + "]"),
    ),
    max_leaves=6,
)


@pytest.fixture(scope="module")
def java():
    command = [
        "java",
        *QUICK_JVM.split(),
        "-cp",
        JAR,
        Path(__file__).with_name("Reference.java"),
    ]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:

        def ask(mode, content):
            process.stdin.write(mode + base64.b64encode(content) + b"\n")
            process.stdin.flush()
            return json.loads(process.stdout.readline())

        yield ask


@given(PROPERTIES)
@settings(max_examples=400)
@example("\\\n#a=b")
@example("a\\\n\nb")
@example("a=\\u00\\\n  e9")
@example("a = = b \\")
def test_properties_are_read_as_java_reads_them(java, text):
    expected = java(b"p", text.encode("latin-1"))
    try:
        entries = {each.name: each.value for each in parse_properties(SourceFile("", text))}
    except BadEscape:
        assert expected == "refused"
        return
    if expected.get("") == "":  # Java gives one for a last line that is only a backslash.
        entries[""] = ""
    assert entries == expected


@given(PROPERTIES.filter(lambda text: "u" not in text))
@example("a=b\\\n  \\tc")
def test_each_character_is_traced_to_where_it_was_written(text):
    for entry in parse_properties(SourceFile("", text)):
        for index, character in enumerate(entry.value):
            [again] = parse_properties(SourceFile("", "k=x" + entry.locate(index, index + 1).text))
            assert again.value == "x" + character


@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
def test_line_numbers(end):
    text = "# a \\\n\na=1\n  b : 2\\\n   3\nc 4".replace("\n", end)
    a, b, c = parse_properties(SourceFile("", text))
    assert [a.key.line, b.key.line, b.locate(1, 2).line, c.key.line] == [3, 4, 5, 6]


def plain(node):
    if isinstance(node.value, dict):
        return {name: plain(each) for name, each in node.value.items()}
    return [plain(each) for each in node.value] if isinstance(node.value, list) else node.value


@given(_NEARLY_JSON, st.integers(0, 40), st.sampled_from(["", "", *",}{\"'\\ #]:"]), st.booleans())
@settings(max_examples=300)
def test_json_is_read_as_gson_reads_it(java, value, at, slip, replaces):
    text = f'"k":{value}}}'
    text = "{" + text[:at] + slip + text[at + replaces :]
    try:
        ours = plain(parse_json(text, lambda start, end: Location(SourceFile(""), start, end)).root)
    except BadJson:
        ours = "refused"
    assert ours == java(b"j", text.encode())
