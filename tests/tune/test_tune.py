import itertools
from types import SimpleNamespace

import pytest
import yaml

from support.huggingface_models import picture, text_model, vision_model
from support.projects import assert_plain_error, write_tree
from support.servers import surehand
from surehand import ImageClassifier, TextClassifier
from surehand.core.model_config import parse_model_config
from surehand.repository.sources import open_source
from surehand.testing import Client
from surehand.torchserve_files.generator.model_keys import model_config_text
from surehand.tune import report, run
from surehand.tune.pools import PoolLauncher
from surehand.tune.search import Goal

HANDLER = """
import os, time
from surehand import Handler, InvalidInput

class Slow(Handler):
    max_batch_size = 4

    def predict(self, texts: list[str]):
        if len(texts) > 8:
            os._exit(9)
        assert "bad" not in texts
        time.sleep(0.01)
        return [text + self.options["ending"] for text in texts]
"""
CONFIG = "surehand: {timeout: 77}\nhandler: {ending: '!'}\nbatchSize: 3\n"


@pytest.fixture
def project(tmp_path):
    lines = "".join(f"text {number}\r\n" for number in range(200))
    files = {"handler.py": HANDLER, "model-config.yaml": CONFIG, "in.txt": lines.encode("utf-16")}
    return write_tree(tmp_path, files)


def tune(project, *flags, source=None):
    files = ("--samples", project / "in.txt", "--out", project / "out.yaml")
    return surehand("tune", source or project, *files, *flags)


def test_any_handler_gets_its_chunks_tuned_and_a_crash_costs_one_candidate(project):
    result = tune(project, "--time", "20", "--set", "workers=1")
    assert result.returncode == 0, result.stdout
    assert "size=16: its process crashed" in result.stdout
    assert "too small to tell" in result.stdout
    written = yaml.safe_load((project / "out.yaml").read_text())
    assert written["surehand"].items() >= {"timeout": 77, "max_batch_size": 8}.items()
    assert "agreement" not in written["surehand"]
    assert (written["handler"], written["batchSize"]) == ({"ending": "!"}, 3)


@pytest.mark.parametrize(
    ("files", "flags", "message"),
    [
        ({"out.yaml": "mine"}, [], "Add --force"),
        ({}, ["--set", "precision=int8"], "cannot use"),
        ({}, ["--set", "runtime=compile", "--set", "precision=int8"], "There is no runtime"),
        ({"in.txt": "a\nb\nbad\n" + "\n".join("cdefghij")}, [], "line 3: Slow.predict raised"),
        ({}, ["--agreement", "0.995"], "percentage"),
        ({"in.txt": '"a"\n"b"\n\n{"c": 1}\n'}, [], "line 4: expected text"),
        ({}, ["--time", "9", "--max-latency", "1ms", "--set", "workers=1"], "nothing was written"),
    ],
)
def test_a_failure_writes_nothing(project, files, flags, message):
    assert_plain_error(tune(write_tree(project, files), *flags), message)
    out = project / "out.yaml"
    assert (out.read_text() if out.exists() else None) == files.get("out.yaml")


def test_not_even_force_writes_over_the_samples(project):
    before = (project / "in.txt").read_bytes()
    assert_plain_error(
        tune(project, "--out", project / "in.txt", "--force", "--time", 5), "samples"
    )
    assert (project / "in.txt").read_bytes() == before


def test_a_load_shows_that_a_handler_cannot_be_audited(project, tmp_path_factory):
    scratch = tmp_path_factory.mktemp("scratch")
    source = open_source(str(project), None, None, [], scratch, None)
    config = source.config.with_settings({"precision": "tf32", "agreement": 99.5})
    problem = run._why_no_audit(PoolLauncher(source, scratch, lambda: None), config, 60)
    assert report.audit_note(99.5, problem).endswith("cannot run its model in both precisions.")


def test_a_config_that_turns_the_audit_off_keeps_it_off():
    config = parse_model_config(b"surehand: {agreement: none}", "model-config.yaml")
    kept = SimpleNamespace(settings={"runtime": "onnx", "precision": "int8", "close_calls": None})
    text = model_config_text(run._tuned_config(config, kept, None, Goal(0.995, None, {})))
    assert yaml.safe_load(text)["surehand"]["agreement"] is None


@pytest.mark.slow
def test_a_classifier_is_tried_in_int8_and_its_config_loads(tmp_path):
    texts = [" ".join(each) for each in itertools.product(["good", "bad", "a", "film"], repeat=4)]
    write_tree(tmp_path, {"in.txt": "\n".join(texts)})
    folder = text_model("BertForSequenceClassification", initializer_range=0.2)
    result = tune(tmp_path, "--time", "90", "--set", "precision=int8", source=folder)
    assert result.returncode == 0, result.stdout
    assert "onnx int8 close_calls=1" in result.stdout
    assert "Failed" not in result.stdout
    written = yaml.safe_load((tmp_path / "out.yaml").read_text())["surehand"]
    assert (written["precision"], written["agreement"]) == ("int8", 99.5)
    tuned = Client(TextClassifier, folder, config=tmp_path / "out.yaml").predict(texts)
    plain = Client(TextClassifier, folder).predict(texts)
    assert [each["label"] for each in tuned] == [each["label"] for each in plain]


@pytest.mark.slow
def test_a_generator_is_compared_with_its_own_precision(tmp_path):
    write_tree(tmp_path, {"in.txt": "\n".join(f"a {each} film" for each in "abcdefghijkl")})
    result = tune(
        tmp_path, "--time", "150", "--set", "workers=1", source=text_model("GPT2LMHeadModel")
    )
    assert result.returncode == 0, result.stdout
    assert "eager native" in result.stdout
    assert "eager bfloat16" in result.stdout
    assert "eager int8" in result.stdout
    assert "Not tried: onnx int8, onnx float32: surehand has no ONNX graph" in result.stdout


@pytest.mark.slow
def test_an_image_classifier_is_tuned_on_a_folder_of_images(tmp_path):
    images = {f"photos/{width % 2}/{width}.png": picture(width) for width in range(20, 44)}
    write_tree(tmp_path, images)
    layers = {"embedding_size": 8, "hidden_sizes": [8], "depths": [1], "num_labels": 7}
    folder, out = vision_model("ResNetForImageClassification", **layers), tmp_path / "out.yaml"
    fixed = ("--set", "runtime=onnx", "--set", "workers=1", "--set", "max_batch_cost=9999")
    result = surehand("tune", folder, "--samples", tmp_path / "photos", "--out", out, *fixed)
    assert result.returncode == 0, result.stdout
    assert "Read 24 different items. The first: '0/20.png'" in result.stdout
    assert "Not tried: onnx int8: int8 is for linear layers" in result.stdout
    assert "Kept onnx float32" in result.stdout
    assert len(Client(ImageClassifier, folder, config=out).predict([picture()])[0]) == 5
