"""TorchServe's built-in vision handlers, on the real TorchServe and on surehand.

They are here because this environment has torchvision.
"""

import base64
import io
import json

import pytest

from classic.answers import assert_same, send
from classic.calls import MULTIPART, Call, as_json, part, parts
from classic.stores import archive, on_both

NETWORK = """
from torchvision.models.resnet import BasicBlock, ResNet

class Tiny(ResNet):
    def __init__(self):
        super().__init__(BasicBlock, [1, 1, 1, 1], num_classes=6)
"""
CLASSIFIER = "/predictions/classifier"


def picture(kind):
    from PIL import Image

    file = io.BytesIO()
    Image.radial_gradient("L").convert("RGB").save(file, kind)
    return file.getvalue()


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    import torch

    folder, names = tmp_path_factory.mktemp("vision"), {}
    exec(NETWORK, names)
    torch.manual_seed(0)
    torch.save(names["Tiny"]().state_dict(), folder / "weights.pth")
    (folder / "tiny.py").write_text(NETWORK)
    labels = folder / "index_to_name.json"
    labels.write_text(json.dumps({index: f"class {index}" for index in range(6)}))
    flags = ("--model-file", folder / "tiny.py", "--serialized-file", folder / "weights.pth")
    store = folder / "model-store"
    archive(store, "classifier", "image_classifier", *flags, extra=[labels], torch=True)
    with pytest.MonkeyPatch.context() as patch:
        # The last digits of a sum depend on how many threads share it.
        patch.setenv("OMP_NUM_THREADS", "1")
        properties = "load_models=all\ndefault_workers_per_model=1\n"
        with on_both(folder, properties, last="classifier") as servers:
            yield servers


@pytest.mark.parametrize(
    "call",
    [
        lambda: Call(CLASSIFIER, picture("JPEG"), method="PUT"),
        lambda: Call(CLASSIFIER, picture("PNG"), "image/png"),
        lambda: Call(CLASSIFIER, parts(part("data", picture("PNG"), "a", "image/png")), MULTIPART),
        lambda: Call(CLASSIFIER, base64.b64encode(picture("PNG")), "text/plain"),
        lambda: as_json(CLASSIFIER, [[[0.5] * 8] * 8] * 3),
    ],
    ids=["curl -T", "binary", "multipart", "base64", "pixels"],
)
def test_an_image_gets_the_same_classes(pair, call):
    assert assert_same(pair, call()) == 200
    classes = json.loads(send(pair.surehand, call()).body)
    assert len(classes) == 5
    assert all(name.startswith("class ") for name in classes)


def test_an_image_gets_the_same_explanation(pair):
    assert assert_same(pair, as_json("/explanations/classifier", [[[0.5] * 8] * 8] * 3)) == 200


def test_what_is_no_image_gets_the_same_error(pair):
    assert assert_same(pair, Call(CLASSIFIER, b"no image", "image/png")) == 503
