"""A person's own handler that passes a wrapper through `accelerate`."""

import numpy as np
import pytest
import torch

from support import simple_models
from support.huggingface_models import text_model, tokenizer
from support.simple_models import one_thread, open_wrapper, predict_alone, sentences
from surehand import Handler, accelerate
from surehand.testing import Client, SetupError

TEXTS = sentences(3, 12, 1, 7)


def handler_of(open_model):
    class Own(Handler):
        def load(self, model_dir, device):
            return accelerate(*open_model(model_dir))

        def predict(self, texts: list[str]):
            with one_thread():
                return list(zip(*self.model.predict(texts)))

    return Own


def around(name, **args):
    return handler_of(lambda folder: [open_wrapper(name, "bert", folder, args)])


@pytest.mark.parametrize("runtime", ["eager", "onnx"])
@pytest.mark.parametrize("name", ["ClassificationModel", "MultiLabelClassificationModel"])
def test_a_classifiers_own_predict_skips_the_padding(name, runtime):
    wrapper, folder = simple_models.classifier(name=name)
    labels, outputs = predict_alone(wrapper, TEXTS)
    client, rows = Client(around(name), folder, runtime=runtime, device="cpu"), []
    layer = client.handler.model.model.bert.encoder.layer[0].attention.self.key
    layer.register_forward_pre_hook(lambda _, given: rows.append(given[0].shape[:-1].numel()))
    answers = client.predict(TEXTS)
    np.testing.assert_equal([label for label, _ in answers], list(labels))
    np.testing.assert_allclose([scores for _, scores in answers], outputs, atol=1e-4)
    real_tokens = sum(map(len, wrapper.tokenizer(TEXTS)["input_ids"]))
    assert rows == ([real_tokens] if runtime == "eager" else [])


def test_a_tagger_keeps_its_labels():
    wrapper, folder = simple_models.tagger()
    client = Client(around("NERModel"), folder, device="cpu", runtime="onnx")
    assert [tags for tags, _ in client.predict(TEXTS)] == predict_alone(wrapper, TEXTS)[0]


def test_what_it_cannot_speed_up_is_refused_with_the_cure():
    import transformers

    folder = simple_models.classifier()[1]
    generator = transformers.AutoModelForCausalLM.from_pretrained(text_model("GPT2LMHeadModel"))
    for handler, message in (
        (around("ClassificationModel", dynamic_quantize=True), "Turn those off"),
        (around("RepresentationModel"), "Subclass the ready-made handler"),
        (handler_of(lambda _: [generator, tokenizer()]), "takes a transformers encoder"),
        (handler_of(lambda _: [torch.nn.Linear(2, 2), tokenizer()]), "or an example of a call"),
    ):
        with pytest.raises(SetupError, match=message):
            Client(handler, folder)


def test_a_wrappers_network_is_a_module_like_any_other():
    network = simple_models.classifier(name="MultiLabelClassificationModel")[0].model
    assert accelerate(network, input_ids=torch.ones(2, 3).long()) is network
