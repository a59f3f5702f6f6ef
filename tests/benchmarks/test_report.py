"""Which peer each ratio is to, and when a target counts as met."""

import pytest

from benchmarks.compare.report import to_markdown
from benchmarks.compare.results import Results, Row, Section
from benchmarks.compare.targets import verdicts


def results_of(task, rows, hardware="A CPU (avx2)"):
    return Results("", {}, {"it": Section(task, "m", "cpu", hardware, rows=rows)})


def row(agreement=1, arithmetic="", **figures):
    lists = {name: value if isinstance(value, list) else [value] for name, value in figures.items()}
    return Row(arithmetic, lists, agreement, closeness=1)


def judged(*arguments):
    return [tuple(verdict[2:6]) for _, verdict in verdicts(results_of(*arguments))]


def test_a_ratio_is_to_the_median_of_the_fastest_float32_peer():
    rows = {
        "kserve": row(lone=40, bulk=10),
        "mosec": row(lone=50, bulk=[1, 20, 90]),
        "mosec-matched": row(lone=5, bulk=99),
        "surehand": row(lone=80),
        "tuned": row(lone=10, bulk=100),
    }
    report = to_markdown(results_of("classifier", rows))
    assert (
        "| Fastest float32 peer | stock KServe | mosec |\n"
        "| surehand, built-in server | 0.50x |  |\n"
        "| surehand, built-in server, tuned | 4.00x | 5.00x |\n"
        "\n## Targets on A CPU (avx2)\n"
    ) in report
    assert report.splitlines()[-3:] == [
        "| m, short texts, default | One caller | stock KServe | 0.50x | 1.2x or more | No |  |",
        "| m, short texts, tuned | One caller | stock KServe | 4.00x | 3.3x or more | Yes |  |",
        "| m, short texts, tuned | 512 at once | mosec | 5.00x | 5.5x or more | No |  |",
    ]


@pytest.mark.parametrize(
    ("hardware", "agreement", "target", "met"),
    [
        ("(avx2)", 0.996, "5.5x or more", "Yes"),
        ("(avx2)", 0.99, "5.5x or more", "No: 99.0% agreement"),
        ("(avx2, avx_vnni)", 1, "10x or more", "No"),
    ],
)
def test_the_tuned_classifier_is_judged_by_cpu_and_by_agreement(hardware, agreement, target, met):
    rows = {"mosec": row(bulk=10), "tuned": row(agreement, bulk=60)}
    assert judged("classifier", rows, hardware) == [("mosec", "6.00x", target, met)]


@pytest.mark.parametrize(
    ("ours", "theirs", "peer", "ratio"),
    [
        (1, 0.99, "Infinity", "3.00x"),
        (1, 0.995, "fastembed on mosec (int8)", "1.20x"),
        (0.98, 0.98, "fastembed on mosec (int8)", "1.20x"),
    ],
)
def test_a_tuned_embedder_meets_int8_peers_only_at_equal_agreement(ours, theirs, peer, ratio):
    rows = {
        "infinity": row(bulk=10),
        "infinity-int8": Row("int8", failure="it did not start"),
        "fastembed-int8": row(theirs, "int8", bulk=25),
        "surehand": row(bulk=13),
        "tuned": row(ours, bulk=30),
    }
    default, tuned = judged("embedder", rows)
    assert default == ("Infinity", "1.30x", "1.3x or more", "Yes")
    assert tuned[:2] == (peer, ratio)
    assert "set no target: Infinity (int8) on m" in to_markdown(results_of("embedder", rows))


def test_a_throughput_shows_the_limit_of_its_own_precision():
    rows = dict.fromkeys(("mosec", "surehand", "tuned"), row(lone=1, bulk=10))
    results = results_of("classifier", rows)
    results.sections["it"].limits = {"float32": 20, "int8": 70}
    results.sections["it"].tuned_settings = {"precision": "int8"}
    assert [verdict.limit for _, verdict in verdicts(results)] == ["", "2.00x", "", "7.00x"]


def test_the_no_op_is_judged_against_mosec_even_if_another_is_faster():
    rows = {"kserve": row(crowd=200), "mosec": row(crowd=100), "surehand": row(crowd=90)}
    assert judged("no-op", rows) == [("mosec", "0.90x", "0.9x or more", "Yes")]


def test_start_up_and_memory_are_judged_against_stock_kserve():
    rows = {"kserve": row(start_s=10, after_mb=800), "surehand": row(start_s=12, after_mb=890)}
    assert judged("classifier", rows) == [
        ("stock KServe", "1.20x", "1.1x or less", "No"),
        ("stock KServe", "+90 MB", "+100 MB or less", "Yes"),
    ]


def test_an_interrupted_run_is_reported_without_its_unmeasured_rows():
    rows = {"infinity": row(lone=5), "fastembed-int8": Row(), "tuned": Row()}
    report = to_markdown(results_of("embedder", rows))
    assert "| Infinity | 5.0 |" in report
    assert "Targets" not in report
