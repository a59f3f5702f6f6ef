import base64
import io

import pytest
import torch
import transformers
from PIL import Image

from support.huggingface_models import (
    close_to,
    example_handler,
    image_processor,
    opened,
    picture,
    pipeline,
    record_passes,
    refusal,
    vision_model,
)
from support.pictures import ENCODINGS, GREY, PLAIN
from surehand import AnyPipeline, ImageClassifier
from surehand.testing import Client


def sideways():
    exif, file = Image.Exif(), io.BytesIO()
    exif[0x0112] = 6
    opened(picture()).save(file, "JPEG", exif=exif)
    return file.getvalue()


def enormous():
    file = io.BytesIO()
    Image.new("1", (8000, 8000)).save(file, "PNG")
    return file.getvalue()


IMAGES = [
    picture(),
    picture(64, 48, "L", "JPEG"),
    picture(33, 70, "RGBA"),
    picture(50, 50, "P", "GIF"),
    picture(41, 41, "CMYK", "JPEG"),
    sideways(),
]


@pytest.fixture(scope="module")
def folder():
    return vision_model("ViTForImageClassification", num_labels=7)


@pytest.fixture(scope="module")
def client(folder):
    return Client(ImageClassifier, folder)


def alone(folder, images, **parameters):
    classify = pipeline("image-classification", folder)
    return close_to([classify(opened(image), **parameters) for image in images])


@pytest.mark.parametrize(
    "parameters", [{}, {"top_k": 1}, {"top_k": 99}, {"function_to_apply": "none"}]
)
def test_an_image_gets_the_labels_it_would_get_alone(client, folder, parameters):
    passes = record_passes(client.handler.model)
    assert client.predict(IMAGES, **parameters) == alone(folder, IMAGES, **parameters)
    assert passes == [len(IMAGES)]


def test_one_picture_gets_one_answer(client, folder):
    assert client.predict(list(ENCODINGS.values())) == alone(folder, [PLAIN]) * len(ENCODINGS)


@pytest.mark.parametrize("handler", [ImageClassifier, AnyPipeline])
def test_a_model_with_one_channel_gets_the_picture_in_grey(handler):
    size = {"height": 24, "width": 32}
    processor = image_processor(size=size, image_mean=[0.5], image_std=[0.5], do_convert_rgb=True)
    folder = vision_model(
        "ViTForImageClassification", processor, num_channels=1, image_size=[24, 32], patch_size=8
    )
    model = transformers.ViTForImageClassification.from_pretrained(folder)
    best = model(torch.tensor(GREY)[None, None] / 127.5 - 1).logits.softmax(-1)[0].max(0)
    expected = close_to([{"label": f"LABEL_{best.indices}", "score": best.values.item()}])
    client = Client(handler, folder)
    assert client.predict([PLAIN, ENCODINGS["alpha"]], top_k=1) == [expected] * 2
    assert client.predict([picture()]) == close_to(client.predict([picture(mode="L")]))


def test_images_that_keep_their_sizes_are_not_padded():
    layers = {"embedding_size": 8, "hidden_sizes": [8], "depths": [1], "num_labels": 3}
    folder = vision_model(
        "ResNetForImageClassification", image_processor(do_resize=False), **layers
    )
    assert Client(ImageClassifier, folder).predict(IMAGES) == alone(folder, IMAGES)


def test_base64_is_read_and_a_path_is_not(client, folder, tmp_path):
    text = base64.b64encode(IMAGES[0]).decode()
    assert client.predict([text, {"b64": text}]) == alone(folder, IMAGES[:1]) * 2
    path = tmp_path / "cat.png"
    path.write_bytes(IMAGES[0])
    assert "never opened" in refusal(client, str(path))


@pytest.mark.parametrize("size", [(1, 1), (3, 3), (40, 1), (40, 3), (1, 40)])
def test_a_tiny_image_is_not_mistaken_for_channels(client, size):
    def filled(size):
        file = io.BytesIO()
        Image.new("RGB", size, (200, 30, 90)).save(file, "PNG")
        return file.getvalue()

    assert client.predict([filled(size)]) == close_to(client.predict([filled((32, 32))]))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (bytes, "whole image"),
        (lambda: picture()[:200], "whole image"),
        (lambda: 7, "expected an upload"),
        (enormous, "pixels"),
        (lambda: picture(2, 500), "times the other"),
    ],
)
def test_bad_images_are_refused(client, make, message):
    assert message in refusal(client, make())


def test_the_example_handler_answers_with_scores_by_label(folder):
    expected = {each["label"]: each["score"] for each in alone(folder, IMAGES[:1])[0]}
    assert Client(example_handler("image_classifier"), folder).predict(IMAGES[:1]) == [expected]
