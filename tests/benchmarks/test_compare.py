"""The harness runs, and its checks can fail. Nothing here asserts a speed."""

import json
import shutil
import sys
from xml.etree import ElementTree

import pytest

from benchmarks.compare import preparing
from benchmarks.compare.checking import Checker, WrongAnswer
from benchmarks.compare.main import main, split_texts
from benchmarks.compare.report import to_markdown
from benchmarks.compare.results import PEERS, WORKLOADS, Results, Row, Section
from support.huggingface_models import edit_json, text_model
from support.servers import REPO, surehand

QUICK = ["--rounds", "1", "--seconds", "0.2", "--devices", "cpu"]
GOOD, BAD = {"label": "good", "score": 0.9}, {"label": "bad", "score": 0.9}


@pytest.fixture(scope="module")
def tiny():
    return text_model("BertForSequenceClassification")


def compare(*flags):
    result = surehand(*flags, command=[sys.executable, "-m", "benchmarks.compare"], cwd=REPO)
    assert result.returncode == 0, result.stdout
    return result.stdout


def test_a_run_gives_tables_a_chart_and_numbers_to_redraw_them_from(tiny, tmp_path):
    flags = ["--models", "classifier", "--folder", f"classifier={tiny}", "--out", str(tmp_path)]
    main([*QUICK, *flags, "--servers", "kserve", "surehand", "--workloads", *WORKLOADS])
    rows = Results.load(tmp_path / "results.json").on_cpu("classifier").rows
    assert list(rows) == ["kserve", "surehand"]
    for row in rows.values():
        assert {*WORKLOADS, "start_s", "ready_mb"} <= set(row.figures)
        assert (row.agreement, row.texts_checked) == (1, len(split_texts(None)[0]))
    report = (tmp_path / "report.md").read_text()
    assert "| Fastest float32 peer" + " | stock KServe" * len(WORKLOADS) + " |" in report
    assert ElementTree.parse(tmp_path / "chart.svg").getroot().tag.endswith("svg")
    assert report in compare("--redraw", "--out", tmp_path)


def test_every_peer_answers(tmp_path):
    compare(*QUICK, "--models", "no-op", "--servers", *PEERS, "--out", tmp_path)
    rows = json.loads((tmp_path / "results.json").read_text())["sections"]["no-op on cpu"]["rows"]
    assert {name: row["agreement"] for name, row in rows.items()} == dict.fromkeys(PEERS, 1)


def test_a_wrong_answer_fails_the_run(tiny, tmp_path, monkeypatch):
    swapped = shutil.copytree(tiny, tmp_path / "swapped")
    edit_json(swapped / "config.json", id2label={"0": "LABEL_1", "1": "LABEL_0"})
    pack = preparing.surehand_archive
    monkeypatch.setattr(preparing, "surehand_archive", lambda _, out: pack(swapped, out))
    flags = ["--models", "classifier", "--folder", f"classifier={tiny}", "--out", str(tmp_path)]
    with pytest.raises(SystemExit, match="Wrong answer: bare loop answered"):
        main([*QUICK, *flags, "--servers", "bare"])
    assert not (tmp_path / "report.md").exists()


@pytest.mark.parametrize(
    ("expected", "answers"),
    [
        (GOOD, [BAD]),
        (GOOD, [{**GOOD, "score": 0.8}]),
        (GOOD, [{**GOOD, "score": float("nan")}]),
        (GOOD, []),
        ([1.0, 0.0], [[1.0, 0.1]]),
        ([1.0, 0.0], [[2.0, 0.0]]),
        (4, [5]),
    ],
)
def test_a_float32_row_may_differ_only_by_rounding(expected, answers):
    checker = Checker("it", {"text": expected}, is_lossy=False)
    checker.check([(["text"], [expected])])
    with pytest.raises(WrongAnswer):
        checker.check([(["text"], answers)])


def test_a_lossy_row_is_scored_by_text_and_fails_at_chance():
    texts = [str(number) for number in range(100)]
    checker = Checker("it", dict.fromkeys(texts, GOOD), is_lossy=True)
    checker.check([(texts, [BAD] + [GOOD] * 99), (texts[1:], [GOOD] * 99)])
    assert checker.agreement == pytest.approx(0.99)
    with pytest.raises(WrongAnswer, match="agrees with float32 only"):
        checker.check([(texts, [GOOD, BAD] * 50)])


def test_tune_sees_none_of_the_judged_texts(tmp_path):
    (file := tmp_path / "texts.tsv").write_text("".join(f"t{n % 900}\t1\n" for n in range(1800)))
    judged, samples = split_texts(file)
    assert (len(judged), len(samples), len({*judged, *samples})) == (512, 388, 900)


def test_a_ratio_is_to_the_median_of_the_fastest_float32_peer():
    figures = {
        "kserve": {"lone": [40], "bulk": [10]},
        "mosec": {"lone": [50], "bulk": [1, 20, 90]},
        "mosec-matched": {"lone": [5], "bulk": [99]},
        "surehand": {"lone": [80]},
        "tuned": {"lone": [10], "bulk": [120]},
    }
    rows = {name: Row("", values, agreement=1) for name, values in figures.items()}
    section = Section("classifier", "", "cpu", "", rows)
    report = to_markdown(Results("", {}, {"classifier on cpu": section}))
    assert report.splitlines()[-3:] == [
        "| Fastest float32 peer | stock KServe | mosec |",
        "| surehand, built-in server | 0.50x |  |",
        "| surehand, built-in server, tuned | 4.00x | 6.00x |",
    ]
