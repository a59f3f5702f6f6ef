"""`EasyOCRReader`, compared with EasyOCR's own answers."""

import shutil
import sys

import easyocr
import numpy as np
import pytest
import torch
import yaml
from PIL import Image

from support.easyocr_models import reader_of, written
from support.items import bad_images, refusal, saved
from support.servers import REPO, pack, serve
from surehand import EasyOCRReader, place
from surehand.core.engine.discovery import HandlerFile
from surehand.models import catalog
from surehand.testing import Client, SetupError

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::DeprecationWarning")


HELLO = saved(written("Hello world 42"))
TWO_LINES = saved(written("Open daily\nfrom nine", (192, 96), "navy", "yellow"))
IMAGES = [
    HELLO,
    TWO_LINES,
    saved(written("Exit", (96, 64)).convert("RGBA")),
    saved(Image.fromarray(np.asarray(written("Grey", (96, 64), "gray").convert("L"), "u2") * 257)),
    saved(Image.new("L", (1, 1))),
]


@pytest.fixture(scope="module")
def reader(weights_dir):
    return reader_of(weights_dir)


@pytest.fixture(scope="module")
def client(weights_dir):
    return Client(EasyOCRReader, weights_dir, device="cpu")


def alone(reader, image, **parameters):
    return [
        {
            "text": text,
            "score": pytest.approx(score[0], abs=1e-4) if score else None,
            "box": np.asarray(box).tolist(),
        }
        for box, text, *score in reader.readtext(image, **parameters)
    ]


def texts(lines):
    return " ".join(line["text"] for line in lines)


def test_an_image_gets_the_librarys_own_answer(client, reader):
    answers = client.predict(IMAGES)
    assert answers == [alone(reader, image) for image in IMAGES]
    assert texts(answers[0]) == "Hello world 42"


@pytest.mark.parametrize(
    "parameters",
    [
        {"paragraph": True},
        {"allowlist": "0123456789"},
        {"blocklist": "e"},
        {"min_size": 500},
        {"link_threshold": 1.0, "low_text": 0.7},
    ],
)
def test_a_parameter_changes_the_answer_as_in_the_library(client, reader, parameters):
    expected = alone(reader, TWO_LINES, **parameters)
    assert client.predict([TWO_LINES], **parameters) == [expected]
    assert client.predict([TWO_LINES]) != [expected]


def test_text_upside_down(client):
    image = saved(written("Market", (128, 64)).rotate(180))
    assert texts(*client.predict([image], rotation_info=[180], decoder="beamsearch")) == "Market"


def test_the_example_reaches_the_recogniser(client):
    assert texts(*client.predict(client.handler.examples))


def test_a_bad_item_gets_a_400(client, tmp_path):
    for item, reason in bad_images(tmp_path / "real.png"):
        assert reason in refusal(client, item)
    assert "too thin" in refusal(client, saved(Image.new("L", (3000, 1))))
    assert "at most 1" in refusal(client, HELLO, low_text=2)
    assert "one of 90, 180, 270" in refusal(client, HELLO, rotation_info=[45])


def test_lists_of_characters_that_the_model_does_not_know(client):
    assert not texts(*client.predict([HELLO], allowlist="東\ud800")).strip()
    assert texts(*client.predict([HELLO], blocklist="東\ud800")) == "Hello world 42"


def test_easyocrs_own_folder_loads_and_nothing_is_written(weights_dir, tmp_path, monkeypatch):
    monkeypatch.setattr(easyocr.easyocr, "MODULE_PATH", str(tmp_path / "home"))
    shutil.copytree(weights_dir, tmp_path / "model")
    before = sorted(tmp_path.rglob("*")), list(sys.path)
    assert catalog.choose(tmp_path, "it").class_name == "EasyOCRReader"
    assert texts(*Client(EasyOCRReader, tmp_path).predict([HELLO])) == "Hello world 42"
    assert (sorted(tmp_path.rglob("*")), sys.path) == before


def test_weights_are_never_downloaded(weights_dir, monkeypatch):
    monkeypatch.delattr(easyocr.easyocr, "download_and_unzip")
    with pytest.raises(SetupError, match=r"Missing .*latin_g2\.pth.*`languages`"):
        Client(EasyOCRReader, weights_dir, options={"languages": ["fr"]})


def test_a_custom_network_runs_only_when_asked_for(weights_dir, reader, tmp_path):
    folder = shutil.copytree(weights_dir, tmp_path / "own")
    (folder / "english_g2.pth").rename(folder / "own_network.pth")
    (folder / "own_network.py").write_text("from easyocr.model.vgg_model import Model\n")
    sizes = {"input_channel": 1, "output_channel": 256, "hidden_size": 256}
    described = {"imgH": 64, "lang_list": ["en"], "character_list": reader.character}
    (folder / "own_network.yaml").write_text(yaml.safe_dump({**described, "network_params": sizes}))
    options = {"recog_network": "own_network"}
    with pytest.raises(SetupError, match="trust_remote_code"):
        Client(EasyOCRReader, folder, options=options)
    assert "own_network" not in sys.modules
    client = Client(EasyOCRReader, folder, options={**options, "trust_remote_code": True})
    assert texts(*client.predict([HELLO])) == "Hello world 42"


def test_place_leaves_the_quantised_cpu_form_alone(weights_dir):
    reader = place(reader_of(weights_dir), "meta")
    assert reader.device == "cpu"
    assert " ".join(reader.readtext(HELLO, detail=0)) == "Hello world 42"


def test_place_moves_the_gpu_form_and_repoints_data_parallel(weights_dir):
    reader = reader_of(weights_dir, quantize=False)
    # As EasyOCR builds it on a machine with two GPUs.
    for name in ("detector", "recognizer"):
        parallel = torch.nn.DataParallel(getattr(reader, name))
        vars(parallel).update(device_ids=[0, 1], src_device_obj=torch.device("cuda:0"))
        setattr(reader, name, parallel)
    place(reader, "meta")
    assert reader.device == "meta"
    regions, _ = reader.detector(torch.zeros(1, 3, 32, 32, device=reader.device))
    characters = reader.recognizer(torch.zeros(1, 1, 64, 32, device=reader.device), None)
    assert regions.is_meta
    assert characters.is_meta


@pytest.mark.gpu
def test_on_the_last_gpu(weights_dir):
    device = f"cuda:{torch.cuda.device_count() - 1}"
    client = Client(EasyOCRReader, weights_dir, device=device)
    assert str(next(client.handler.model.recognizer.parameters()).device) == device
    assert texts(*client.predict([HELLO])) == "Hello world 42"


def test_the_handler_to_copy(weights_dir):
    client = Client(HandlerFile(REPO / "handlers/ocr_reader.py")(), weights_dir)
    assert client.predict([TWO_LINES]) == ["Open daily\nfrom nine"]
    assert client.predict([TWO_LINES], min_score=1.1) == [""]


def test_a_folder_packs_and_serves_on_two_torchserve_workers(weights_dir, tmp_path):
    archive = pack(weights_dir, tmp_path / "out")
    with serve(archive, "--workers", "2", host="torchserve") as server:
        assert texts(server.post("/predictions/{}", content=HELLO).json()) == "Hello world 42"


def test_text_on_a_transparent_ground_is_read(client):
    page = written("Exit", (96, 64)).convert("L")
    ink = Image.merge("LA", [Image.new("L", page.size), page.point(lambda level: 255 - level)])
    expected = client.predict([saved(page)])
    assert expected[0]
    assert client.predict([saved(ink)]) == expected
