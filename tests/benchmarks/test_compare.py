"""The harness runs, and its checks can fail. Nothing here asserts a speed."""

import json
import shutil
from functools import partial
from pathlib import Path
from xml.etree import ElementTree

import pytest
from tokenizers import Tokenizer
from transformers import AutoTokenizer

from benchmarks.compare import inputs, preparing, servers
from benchmarks.compare.arithmetic_limit import operations
from benchmarks.compare.cases import PASSAGES
from benchmarks.compare.checking import Checker, WrongAnswer
from benchmarks.compare.main import main
from benchmarks.compare.model_folders import folder_for
from benchmarks.compare.protocols import INFINITY
from benchmarks.compare.results import WORKLOADS, Results
from benchmarks.compare.rows import STOCK
from benchmarks.peers.peer_model import QUERY, Predictor, Setup, sorted_batches
from support.huggingface_models import TEXTS, edit_json, text_model, vision_model
from surehand import Embedder, ImageClassifier, Reranker
from surehand.testing import Client

QUICK = ["--rounds", "1", "--seconds", "0.2", "--devices", "cpu", "--max-items", "32"]
QUICK += ["--workloads", *WORKLOADS]
GOOD, BAD = {"label": "good", "score": 0.9}, {"label": "bad", "score": 0.9}


@pytest.fixture(scope="module")
def tiny():
    return text_model("BertForSequenceClassification")


def run(out, *flags, **folders):
    [(model, folder)] = folders.items()
    chosen = ["--models", model, "--folder", f"{model}={folder}"]
    main([*QUICK, *chosen, "--out", str(out), *flags])
    return Results.load(out / "results.json")


def test_a_run_gives_tables_a_chart_and_numbers_to_redraw_them_from(tiny, tmp_path, monkeypatch):
    # The trial of a runtime would load the model once more, and is tested with `pack`.
    pack = preparing.pack
    monkeypatch.setattr(preparing, "pack", lambda *arguments: pack(*arguments, "--no-trial"))
    results = run(tmp_path, "--servers", "kserve", "surehand", classifier=tiny)
    rows = results.on_cpu("classifier").rows
    assert list(rows) == ["kserve", "surehand"]
    for row in rows.values():
        assert {*WORKLOADS, "start_s", "ready_mb"} <= set(row.figures)
        assert (row.agreement, row.items_checked) == (1, len(inputs.split_texts(None)[0]))
    for row in results.on_cpu("classifier", PASSAGES).rows.values():
        assert set(row.figures) == {"lone", "crowd", "client_us", "bulk", "after_mb"}
        assert (row.agreement, row.items_checked) == (1, 12)
    report = (file := tmp_path / "report.md").read_text()
    assert "| Fastest float32 peer" + " | stock KServe" * len(WORKLOADS) + " |" in report
    assert "| Memory after load | stock KServe |" in report.splitlines()[-4]
    assert ElementTree.parse(tmp_path / "chart.svg").getroot().tag.endswith("svg")
    file.unlink()
    main(["--redraw", "--out", str(tmp_path)])
    assert file.read_text() == report


def test_the_limit_counts_no_padding_and_only_the_first_token_of_the_last_layer(tiny):
    config = json.loads(Path(tiny, "config.json").read_text())
    width, layers = config["hidden_size"], config["num_hidden_layers"]
    layer, keys_and_values = 4 * width**2 + 2 * width * config["intermediate_size"], 2 * width**2
    tokens = sum(map(len, AutoTokenizer.from_pretrained(tiny)(TEXTS)["input_ids"]))
    each_text = layer - keys_and_values + width**2 + 2 * width
    expected = tokens * ((layers - 1) * layer + keys_and_values) + len(TEXTS) * each_text
    assert operations("classifier", tiny, TEXTS) == 2 * expected


def test_every_stock_server_answers(tmp_path):
    main([*QUICK, "--models", "no-op", "--servers", *STOCK, "--out", str(tmp_path)])
    rows = Results.load(tmp_path / "results.json").on_cpu("no-op").rows
    assert {name: row.agreement for name, row in rows.items()} == dict.fromkeys(STOCK, 1)


def test_a_peer_that_cannot_start_is_reported_with_the_reason(tmp_path, monkeypatch):
    (tmp_path / "on_mosec.py").write_text("import a_missing_library")
    monkeypatch.setattr(servers, "PEER_CODE", tmp_path)
    main([*QUICK, "--models", "no-op", "--servers", "mosec", "--out", str(tmp_path)])
    assert (
        "mosec could not run this model: it did not start: "
        "ModuleNotFoundError: No module named 'a_missing_library'"
    ) in (tmp_path / "report.md").read_text()


def test_a_wrong_answer_from_surehand_fails_the_run(tiny, tmp_path, monkeypatch):
    swapped = shutil.copytree(tiny, tmp_path / "swapped")
    edit_json(swapped / "config.json", id2label={"0": "LABEL_1", "1": "LABEL_0"})
    monkeypatch.setattr(
        preparing, "surehand_archive", lambda _, out: preparing.pack(swapped, out, "--no-trial")
    )
    with pytest.raises(SystemExit, match="Wrong answer: bare loop answered"):
        run(tmp_path, "--servers", "bare", classifier=tiny)
    assert not (tmp_path / "report.md").exists()


def check_against_the_peers(task, folder, items, answers):
    reference = Predictor(Setup(task, str(folder))).predict(items)
    Checker("surehand", dict(zip(items, reference)), is_lossy=False).check([(items, answers)])
    with pytest.raises(WrongAnswer):
        Checker("surehand", dict(zip(items, reference)), False).check([(items, answers[::-1])])


def test_a_bare_encoder_is_served_as_a_normalised_embedder(tmp_path):
    folder = folder_for("embedder", Path(text_model("BertModel")), tmp_path)
    edit_json(folder / "sentence_bert_config.json", max_seq_length=48)
    answers = Client(Embedder, folder).predict(TEXTS)
    assert sum(number**2 for number in answers[0]) == pytest.approx(1, abs=1e-5)
    check_against_the_peers("embedder", folder, TEXTS, answers)


def test_the_peers_rerank_as_surehand_does():
    identity = {"sbert_ce_default_activation_function": "torch.nn.modules.linear.Identity"}
    folder = text_model("BertForSequenceClassification", num_labels=1, **identity)
    answers = Client(Reranker, folder).predict(TEXTS, query=QUERY)
    check_against_the_peers("reranker", folder, TEXTS, answers)


def test_the_peers_classify_images_as_surehand_does():
    folder, images = vision_model("ViTForImageClassification", num_labels=9), inputs.images(4, 0)
    answers = Client(ImageClassifier, folder).predict(images)
    check_against_the_peers("image classifier", folder, images, answers)


def test_the_images_are_seeded_and_all_differ():
    assert inputs.images(3, seed=0) == inputs.images(3, seed=0)
    assert len({*inputs.images(3, seed=0), *inputs.images(3, seed=1)}) == 6


def test_passages_are_seeded_and_span_100_to_500_tokens(tiny):
    passages = inputs.passages(TEXTS, Path(tiny), 24)
    assert passages[:6] == inputs.passages(TEXTS, Path(tiny), 6)
    tokenizer = Tokenizer.from_file(f"{tiny}/tokenizer.json")
    lengths = [len(each) for each in tokenizer.encode_batch(passages)]
    assert 100 <= min(lengths) < 120
    assert 480 < max(lengths) <= 500


def test_sorted_batches_keep_to_their_budget_with_padding():
    texts = ["a" * length for length in (2, 30, 5, 0, 4, 3)]
    assert list(sorted_batches(texts, 10)) == [[1], [2, 4], [5, 0, 3]]


def test_the_scores_that_infinity_ranks_are_put_back_in_order():
    ranked = [{"index": 1, "relevance_score": 5.0}, {"index": 0, "relevance_score": -2.0}]
    _, protocol = INFINITY["reranker"]
    assert protocol.answers({"results": ranked}) == [-2.0, 5.0]


def test_a_file_is_kept_only_if_it_was_made_to_the_end(tmp_path):
    def interrupted(out):
        out.write_text("half")
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        preparing.made_once(tmp_path / "graph", interrupted)
    for text in ("first", "second"):
        file = preparing.made_once(tmp_path / "graph", partial(Path.write_text, data=text))
    assert file.read_text() == "first"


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
        (-11.0, [-11.1]),
        (-11.0, [float("nan")]),
        ([GOOD, BAD], [[BAD, GOOD]]),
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


def test_a_vector_agrees_from_a_cosine_of_99_percent():
    checker = Checker("it", {"a": [1.0, 0.0], "b": [1.0, 0.0]}, is_lossy=True)
    checker.check([(["a", "b"], [[0.995, 0.0999], [0.96, 0.28]])])
    assert (checker.agreement, checker.closeness) == (0.5, pytest.approx(0.9775, abs=1e-4))


def test_tune_sees_none_of_the_judged_texts(tmp_path):
    (file := tmp_path / "texts.tsv").write_text("".join(f"t{n % 900}\t1\n" for n in range(1800)))
    judged, samples = inputs.split_texts(file)
    assert (len(judged), len(samples), len({*judged, *samples})) == (512, 388, 900)
