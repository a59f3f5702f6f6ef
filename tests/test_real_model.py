"""A real classifier, packed once and served on both servers.

`--texts FILE` runs it on your own sentences: one on each line, with an optional tab and 0 or 1.
"""

import json
import sys
import zipfile

import pytest

from support.servers import HOSTS, REPO, at_once, pack, serve, surehand
from surehand.repository.hub import download

MODEL = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
TRIAL = "model/surehand-prepared/1-trial"


@pytest.fixture(scope="module")
def rows(request):
    file = request.config.getoption("--texts") or REPO / "demo/sentences.txt"
    return [line.split("\t") for line in file.read_text().splitlines()]


@pytest.fixture(scope="module")
def alone(rows):
    """What the model answers outside a server, one sentence at a time."""
    from transformers import pipeline

    classify = pipeline("text-classification", str(download(MODEL)), device="cpu")
    return [classify(row[0])[0] for row in rows]


@pytest.fixture(scope="module")
def archive(tmp_path_factory):
    return pack(MODEL, tmp_path_factory.mktemp("real"))


def assert_same(answers, expected):
    assert [each["label"] for each in answers] == [each["label"] for each in expected]
    gap = max(abs(one["score"] - other["score"]) for one, other in zip(answers, expected))
    assert gap < 1e-4
    return gap


def test_pack_times_both_runtimes_and_requires_neither(archive):
    with zipfile.ZipFile(archive) as files:
        [speedup] = json.loads(files.read(f"{TRIAL}/trial.json")).values()
        assert speedup > 0
        assert files.getinfo(f"{TRIAL}/model.onnx").file_size < 1_000_000
        assert b"onnx" not in files.read("requirements.txt")


@pytest.mark.parametrize("host", HOSTS)
def test_one_request_and_64_callers_get_the_models_own_answers(archive, host, rows, alone):
    texts = [row[0] for row in rows]
    with serve(archive, host=host) as server:
        together = server.predict(texts)
        shares = at_once(
            lambda caller: [server.predict([text])[0] for text in texts[caller::64]], range(64)
        )
        assert "In a trial, ONNX Runtime was" in server.log
    apart = [shares[index % 64][index // 64] for index in range(len(texts))]
    gap = max(assert_same(together, alone), assert_same(apart, alone))
    print(f"{host}: {len(texts)} labels equal, scores within {gap:.1e}")
    if all(len(row) == 2 for row in rows):
        right = sum(
            (each["label"] == "POSITIVE") == (row[1] == "1") for each, row in zip(together, rows)
        )
        print(f"{host}: accuracy {right / len(rows):.4f}")


@pytest.mark.slow
@pytest.mark.parametrize("host", HOSTS)
def test_a_plain_archive_of_ones_own_handler(tmp_path, host, rows, alone):
    archiver = f"ARCHIVER={sys.prefix}/bin/torch-model-archiver"
    recipe = ["-B", "-C", REPO / "archives", "sentiment.mar", f"MODEL_DIR={download(MODEL)}"]
    assert surehand(*recipe, f"OUT={tmp_path}", archiver, command=["make"]).returncode == 0
    with serve(tmp_path / "sentiment.mar", host=host) as server:
        assert_same(server.predict([row[0] for row in rows[:50]]), alone[:50])


@pytest.mark.slow
def test_the_demo():
    result = surehand(REPO / "demo/demo.py", command=[sys.executable])
    assert result.returncode == 0, result.stdout
    assert "The servers agree on 1,010 of 1,010 labels" in result.stdout
