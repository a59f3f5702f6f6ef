"""AnyPipeline's shared passes, against each item alone in the library."""

import json
import logging

import numpy as np
import pytest
import torch
import transformers

from support import huggingface_models as tiny
from support.huggingface_models import TEXTS, close_to, opened, picture, pipeline, wav
from support.servers import at_once
from surehand import AnyPipeline
from surehand.core.acceleration import backends, packed_linear
from surehand.testing import Client, RequestError

MASKED = ["a [MASK] film", "[MASK] was not good but [MASK] was long", "it was so [MASK]"]
ENTAILMENT = {"label2id": {"contradiction": 0, "entailment": 1}}
LABELS = {"candidate_labels": ["good", "bad film", "long"]}
PICTURES = [picture(), picture(64, 48), picture(33, 70)]
ROOMY = {"max_batch_cost": 10_000}


def serve(folder, task, handler=AnyPipeline, **settings):
    """A client, and the shape of the input in each pass that it makes from now on."""
    client, shapes = Client(handler, folder, options={"task": task}, **settings), []
    network = client.handler.model.model

    def note(_, __, inputs):
        shapes.append(tuple(inputs[network.main_input_name].shape))

    network.register_forward_pre_hook(note, with_kwargs=True)
    return client, shapes


def rows_once_tested(client, shapes, items, expected, **parameters):
    """The rows in each pass of a second request. The first also has the passes of the test."""
    for _ in range(2):
        shapes.clear()
        assert client.predict(items, **parameters) == close_to(expected)
    return [shape[0] for shape in shapes]


def alone(task, folder, items, **parameters):
    return [pipeline(task, folder)(item, **parameters) for item in items]


@pytest.mark.parametrize(
    ("task", "architecture", "items", "parameters"),
    [
        ("fill-mask", "BertForMaskedLM", MASKED, {"top_k": 2}),
        ("feature-extraction", "BertModel", TEXTS, {}),
        ("text-classification", "BertForSequenceClassification", TEXTS, {}),
        ("text-classification", "GPT2ForSequenceClassification", TEXTS, {"top_k": 2}),
        ("token-classification", "BertForTokenClassification", TEXTS, {}),
    ],
)
def test_texts_of_different_lengths_share_a_pass(task, architecture, items, parameters):
    folder = tiny.text_model(architecture, tiny.tokenizer(padding_side="left"))
    expected = alone(task, folder, items, **parameters)
    rows = rows_once_tested(*serve(folder, task), items, expected, **parameters)
    assert sum(rows) == len(items)
    assert max(rows) >= 3


def test_texts_share_a_pass_in_half_precision(monkeypatch):
    monkeypatch.setattr(backends, "_cpu_has", lambda *_: True)  # torch emulates it if need be.
    task, folder = "feature-extraction", tiny.text_model("BertModel", initializer_range=0.1)
    client, shapes = serve(folder, task, precision="bfloat16")
    assert client.handler.model.model.dtype == torch.bfloat16
    expected = [client.predict([text])[0] for text in TEXTS]
    client.predict(TEXTS)
    shapes.clear()
    for answer, each in zip(client.predict(TEXTS), expected):
        np.testing.assert_allclose(answer, each, atol=0.1)
    assert len(shapes) < len(TEXTS)


def test_the_labels_of_one_text_share_passes_of_bounded_size():
    task = "zero-shot-classification"
    folder = tiny.text_model("BertForSequenceClassification", **ENTAILMENT)
    labels = {
        "candidate_labels": [f"{a} {b}" for a in "abcdef" for b in ("good", "bad film", "cd")]
    }
    client, shapes = serve(folder, task)
    expected = alone(task, folder, TEXTS[-1:], **labels)
    rows = rows_once_tested(client, shapes, TEXTS[-1:], expected, **labels)
    assert (len(rows), sum(rows)) == (2, 18)
    assert max(count * length for count, length in shapes) <= 512


def test_inputs_that_fail_together_are_answered_alone():
    """BART refuses a batch whose rows have different numbers of end tokens."""
    task = "zero-shot-classification"
    folder = tiny.text_model("BartForSequenceClassification", **ENTAILMENT)
    client, shapes = serve(folder, task)
    odd = {"candidate_labels": ["good [SEP] film", "bad"]}
    assert client.predict(TEXTS, **odd) == close_to(alone(task, folder, TEXTS, **odd))
    expected = alone(task, folder, TEXTS[:2], **LABELS)
    assert rows_once_tested(client, shapes, TEXTS[:2], expected, **LABELS) == [6]


@pytest.mark.parametrize(
    ("task", "architecture", "settings"),
    [
        ("feature-extraction", "ConvBertModel", {}),
        ("text-classification", "GPT2ForSequenceClassification", {"pad_token_id": None}),
    ],
)
def test_texts_run_alone_if_the_model_cannot_be_padded(task, architecture, settings):
    folder = tiny.text_model(architecture, **settings)
    rows = rows_once_tested(*serve(folder, task), TEXTS, alone(task, folder, TEXTS))
    assert rows == [1] * len(TEXTS)


def test_a_bad_text_fails_alone_and_leaves_the_pipeline_as_it_was():
    task, words = "feature-extraction", tiny.tokenizer()
    words.add_tokens(["unembedded"])
    folder = tiny.text_model("BertModel", words)
    client, shapes = serve(folder, task)
    run = client.handler.model
    before = dict(vars(run))
    with pytest.raises(RequestError):
        client.predict([*TEXTS, "a film unembedded"])
    assert vars(run) == {**before, "call_count": run.call_count}
    assert max(rows_once_tested(client, shapes, TEXTS, alone(task, folder, TEXTS))) > 1


def detector():
    backbone = transformers.ResNetConfig(
        embedding_size=8, hidden_sizes=[8], depths=[1], out_features=["stage1"]
    )
    sizes = dict.fromkeys(("d_model", "encoder_ffn_dim", "decoder_ffn_dim"), 16)
    layers = {"encoder_layers": 1, "decoder_layers": 1, "num_queries": 2, "init_std": 0.5}
    config = transformers.DetrConfig(
        backbone_config=backbone,
        backbone=None,
        use_timm_backbone=False,
        use_pretrained_backbone=False,
        **sizes,
        **layers,
    )
    processor = tiny.image_processor("Detr", size={"shortest_edge": 32, "longest_edge": 64})
    return tiny.save(transformers.DetrForObjectDetection, config, processor)


def test_images_share_a_pass_only_with_those_that_are_resized_alike():
    """Each keeps the boxes of its own size, which the model is not told."""
    task, folder = "object-detection", detector()
    items = [picture(40, 40), picture(80, 80), picture(60, 30), picture(90, 45)]
    expected = alone(task, folder, map(opened, items), threshold=0.0)
    client, shapes = serve(folder, task, **ROOMY)
    assert rows_once_tested(client, shapes, items, expected, threshold=0.0) == [2, 2]


@pytest.mark.parametrize("parameters", [{}, {"pool": True}])
def test_images_of_a_fixed_size_share_a_pass(parameters):
    task, folder = "image-feature-extraction", tiny.vision_model("ViTModel")
    expected = alone(task, folder, map(opened, PICTURES), **parameters)
    client, shapes = serve(folder, task, **ROOMY)
    assert rows_once_tested(client, shapes, PICTURES, expected, **parameters) == [3]


def test_a_model_whose_rows_affect_each_other_is_found_out(caplog):
    class Centring(AnyPipeline):
        def load(self, model_dir, device):
            run = super().load(model_dir, device)
            run.model.embeddings.register_forward_hook(lambda _, __, out: 2 * out - out.mean(0))
            return run

    task, folder = "image-feature-extraction", tiny.vision_model("ViTModel")
    client, shapes = serve(folder, task, Centring, **ROOMY)
    client.predict(PICTURES[:1] * 2)  # Equal rows would pass the test.
    expected = alone(task, folder, map(opened, PICTURES))
    with caplog.at_level(logging.INFO, "surehand"):
        assert rows_once_tested(client, shapes, PICTURES, expected) == [1, 1, 1]
    assert "one at a time" in caplog.text


def test_sounds_are_never_padded(tmp_path):
    """This model normalises over time, as wav2vec2-base does, so padding would change its text."""
    letters = ["<pad>", "<s>", "</s>", "<unk>", "|", *"abcdefghijklmnopqrstuvwxyz'"]
    (tmp_path / "vocab.json").write_text(json.dumps({each: n for n, each in enumerate(letters)}))
    convolutions = {"conv_dim": [8, 8], "conv_stride": [8, 8], "conv_kernel": [8, 8]}
    folder = tiny.save(
        transformers.Wav2Vec2ForCTC,
        transformers.Wav2Vec2Config(**tiny.sizes(**convolutions)),
        transformers.Wav2Vec2FeatureExtractor(),
        transformers.Wav2Vec2CTCTokenizer(str(tmp_path / "vocab.json")),
    )
    task, random = "automatic-speech-recognition", np.random.default_rng(0)
    noises = [random.integers(-9000, 9000, n, np.int16) for n in (4000, 5000, 4000)]
    timed = {"return_timestamps": "char"}
    expected = alone(task, folder, [each.astype(np.float32) / 2**15 for each in noises], **timed)
    client, shapes = serve(folder, task)
    rows_once_tested(client, shapes, [wav(each.tobytes()) for each in noises], expected, **timed)
    assert sorted(shapes) == [(1, 5000), (2, 4000)]


def test_a_subclass_may_give_the_pipeline_a_list_as_one_item():
    class Splitting(AnyPipeline):
        examples = ()

        def preprocess(self, item: str):
            return item.split()

    task, folder = "text-classification", tiny.text_model("BertForSequenceClassification")
    expected = alone(task, folder, [text.split() for text in TEXTS])
    assert serve(folder, task, Splitting)[0].predict(TEXTS) == close_to(expected)


def test_a_subclass_may_replace_a_step_of_the_pipeline():
    class Positional(AnyPipeline):
        def load(self, model_dir, device):
            run = super().load(model_dir, device)
            run._forward = lambda inputs: run.model(inputs["input_ids"])
            return run

    task, folder = "text-classification", tiny.text_model("BertForSequenceClassification")
    client = Client(Positional, folder, options={"task": task})
    assert client.predict(TEXTS) == close_to(alone(task, folder, TEXTS))


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
def test_linear_layers_are_packed(monkeypatch):
    monkeypatch.setattr(packed_linear, "_packing_is_faster", lambda *_: True)
    task, folder = "fill-mask", tiny.text_model("BertForMaskedLM", intermediate_size=4096)
    client, _ = serve(folder, task)
    layer = client.handler.model.model.bert.encoder.layer[0].intermediate.dense
    assert isinstance(layer.forward, packed_linear.PackedForward)
    assert client.predict(MASKED) == close_to(alone(task, folder, MASKED))


def test_a_subclass_may_call_predict_from_its_own_threads():
    class Threaded(AnyPipeline):
        def predict(self, batch):
            return at_once(super().predict, [batch] * 8)[-1]

    folder = tiny.text_model("BertForSequenceClassification")
    client, _ = serve(folder, "text-classification", Threaded)
    assert client.predict(TEXTS) == close_to(alone("text-classification", folder, TEXTS))
