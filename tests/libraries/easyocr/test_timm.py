"""timm's folders, which need the timm and torchvision of this environment."""

import pytest
import timm
import torch
from huggingface_hub import snapshot_download

from support.huggingface_models import close_to, opened, picture, pipeline
from support.pictures import ENCODINGS, PLAIN
from surehand import ImageClassifier
from surehand.testing import Client


def test_a_timm_model_answers_as_the_pipeline_does():
    folder = snapshot_download("timm/resnet18.a1_in1k", allow_patterns=["*.json", "*.safetensors"])
    images = [picture(300, 200), picture(64, 48, "L", "JPEG"), PLAIN]
    expected = [pipeline("image-classification", folder)(opened(image)) for image in images]
    assert not expected[0][0]["label"].startswith("LABEL")
    answers = Client(ImageClassifier, folder).predict([*images, ENCODINGS["16-bit"]])
    assert answers == close_to([*expected, expected[-1]])


def test_a_fine_tuned_timm_model_with_one_channel_answers_as_timm_does(tmp_path):
    grey = {"input_size": (1, 32, 32), "mean": (0.5,), "std": (0.5,)}
    shape = {"in_chans": 1, "num_classes": 3}
    model = timm.create_model("test_resnet", pretrained_cfg_overlay=grey, **shape).eval()
    torch.nn.init.normal_(model.fc.weight)
    timm.models.save_for_hf(model, tmp_path, model_args=shape, safe_serialization=True)
    prepare = timm.data.create_transform(**timm.data.resolve_data_config(model=model))
    expected = model(prepare(opened(PLAIN))[None]).softmax(-1).max().item()
    answer = Client(ImageClassifier, tmp_path).predict([ENCODINGS["alpha"]])[0]
    assert answer[0]["score"] == pytest.approx(expected, rel=1e-4)
