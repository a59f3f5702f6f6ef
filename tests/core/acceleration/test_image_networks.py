"""`ImageClassifier` in each runtime and precision."""

from pathlib import Path

import pytest
import torch
import transformers

from support.huggingface_models import close_to, image_processor, picture, vision_model
from support.precisions import client_in
from surehand import ImageClassifier, accelerate
from surehand.core.acceleration import onnx_export, runtime_trial
from surehand.core.acceleration.plan import PREPARED
from surehand.core.engine.loading import Loader, ModelSpec
from surehand.core.model_config import ModelConfig
from surehand.testing import Client

IMAGES = [picture(width) for width in (40, 50, 60)]
RESNET = {"embedding_size": 8, "hidden_sizes": [8], "depths": [1], "num_labels": 3}


@pytest.fixture(scope="module")
def vit():
    return vision_model("ViTForImageClassification", num_labels=3, initializer_range=0.1)


@pytest.fixture(scope="module")
def resnet():
    return vision_model("ResNetForImageClassification", **RESNET)


def on_cpu(folder, handler=ImageClassifier, **settings):
    return Client(handler, folder, device="cpu", **settings)


def logits(client, images=IMAGES):
    answers = client.predict(images, function_to_apply="none")
    ordered = (sorted(answer, key=lambda each: each["label"]) for answer in answers)
    return torch.tensor([[each["score"] for each in answer] for answer in ordered])


def torch_passes(client):
    """A list that grows by the number of images in each pass through the model's own head."""
    rows = []
    client.handler.model.classifier.register_forward_pre_hook(lambda _, x: rows.append(len(x[0])))
    return rows


def is_channels_last(client):
    first = client.handler.model.resnet.embedder.embedder.convolution
    return not first.weight.is_contiguous()


class Changed(ImageClassifier):
    def load(self, model_dir, device):
        model = super().load(model_dir, device)
        model.classifier[1].bias.data += torch.tensor([0, 5, 0])
        return model


def test_onnx_runs_the_model_as_load_left_it(resnet):
    client = on_cpu(resnet, Changed, runtime="onnx")
    passes = torch_passes(client)
    torch.testing.assert_close(logits(client), logits(on_cpu(resnet)) + torch.tensor([0, 5, 0]))
    assert not passes


def test_packs_choice_of_onnx_serves_until_the_model_changes(monkeypatch):
    folder = Path(vision_model("ResNetForImageClassification", **RESNET))
    expected = logits(on_cpu(folder))
    monkeypatch.setattr(runtime_trial, "MIN_BYTES_FOR_TRIAL", 1)
    monkeypatch.setattr(runtime_trial, "_speedup", lambda *_: 2)
    config = ModelConfig({"device": "cpu"})
    Loader(ModelSpec(lambda: ImageClassifier, folder, config, folder / PREPARED)).engine()
    client = on_cpu(folder)
    with monkeypatch.context() as patch:
        patch.setattr(torch.nn.Conv2d, "forward", None)
        torch.testing.assert_close(logits(client), expected)
    client.handler.model.classifier[1].bias.data += 1
    torch.testing.assert_close(logits(client), expected + 1)


def test_an_image_of_another_size_than_the_traced_one_runs_in_torch(caplog):
    folder = vision_model(
        "ResNetForImageClassification", image_processor(do_resize=False), **RESNET
    )
    client, images = on_cpu(folder, runtime="onnx"), [*IMAGES, picture(256, 256)]
    passes = torch_passes(client)
    assert client.predict(images) == close_to(on_cpu(folder).predict(images))
    assert passes == [1, 1, 1]
    assert caplog.text.count("A call ran in eager torch") == 1


@pytest.mark.parametrize("runtime", ["eager", "onnx"])
def test_int8_is_near_float32_and_takes_no_notice_of_other_images(vit, runtime):
    client, exact = on_cpu(vit, runtime=runtime, precision="int8"), logits(on_cpu(vit))
    together = logits(client)
    assert 1e-4 < (together - exact).abs().max() < 0.1
    torch.testing.assert_close(torch.cat([logits(client, [each]) for each in IMAGES]), together)


@pytest.mark.parametrize("precision", ["int8", "bfloat16"])
def test_only_close_calls_get_float32s_answer(vit, precision):
    exact = logits(on_cpu(vit))
    rounded = logits(client_in(precision, ImageClassifier, vit, close_calls=1e-9))
    margins = -rounded.topk(2).values.diff()[:, 0]
    margin = float(margins.sort().values[:2].mean())
    mixed = logits(client_in(precision, ImageClassifier, vit, close_calls=margin))
    assert not torch.allclose(rounded, exact, atol=1e-4)
    torch.testing.assert_close(mixed, torch.where(margins[:, None] < margin, exact, rounded))


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_compile_runs_a_graph(resnet, precision, monkeypatch, caplog):
    runs, compile_with = [], torch.compile

    def backend(graph, _):
        return lambda *tensors: runs.append(graph) or graph(*tensors)

    monkeypatch.setattr(torch, "compile", lambda *x, **y: compile_with(*x, **y, backend=backend))
    client = client_in(precision, ImageClassifier, resnet, runtime="compile")
    runs.clear()
    torch.testing.assert_close(logits(client), logits(on_cpu(resnet)), atol=0.05, rtol=0.05)
    assert runs
    assert client.handler.model.dtype == getattr(torch, precision)
    assert "eager" not in caplog.text


def test_a_model_with_hooks_stays_in_torch(resnet, caplog):
    class Features(ImageClassifier):
        def load(self, model_dir, device):
            model = super().load(model_dir, device)
            model.resnet.pooler.register_forward_hook(lambda *x: setattr(self, "seen", x[2]))
            return model

    client = on_cpu(resnet, Features, runtime="onnx")
    client.predict(IMAGES)
    assert len(client.handler.seen) == len(IMAGES)
    assert "torch hooks" in caplog.text


def test_convolutions_use_channels_last_unless_a_subclass_might_mind(resnet):
    assert is_channels_last(on_cpu(resnet))
    assert not is_channels_last(on_cpu(resnet, Changed))


def test_a_network_that_needs_the_usual_layout_keeps_it(resnet, monkeypatch):
    expected, kind = on_cpu(resnet).predict(IMAGES), transformers.models.resnet.modeling_resnet
    forward = kind.ResNetConvLayer.forward

    def with_view(self, inputs):
        outputs = forward(self, inputs)
        return outputs.view(len(outputs), -1).view_as(outputs)

    monkeypatch.setattr(kind.ResNetConvLayer, "forward", with_view)
    assert on_cpu(resnet).predict(IMAGES) == close_to(expected)


def test_a_subclass_that_calls_accelerate_is_exported_once(resnet, monkeypatch):
    class Own(ImageClassifier):
        def load(self, model_dir, device):
            model = super().load(model_dir, device)
            return accelerate(model, pixel_values=torch.rand(2, 3, 32, 32))

    exports, export = [], onnx_export.export
    monkeypatch.setattr(onnx_export, "export", lambda *x: exports.append(export(*x)))
    torch.testing.assert_close(logits(on_cpu(resnet, Own, runtime="onnx")), logits(on_cpu(resnet)))
    assert len(exports) == 1
