"""Each family without padding, beside the library on one text at a time."""

import logging
import pickle

import pytest
import torch
import transformers

from support.huggingface_models import TEXTS, text_sizes, tokenizer
from surehand import accelerate
from surehand.core.acceleration import attention_interface, bert_layers, onnx_export
from surehand.core.acceleration.plan import AccelerationPlan, use_plan
from surehand.core.settings import Settings

DEBERTA_V3 = {
    "relative_attention": True,
    "share_att_key": True,
    "pos_att_type": "p2c|c2p",
    "position_buckets": 8,
    "max_relative_positions": 12,
    "norm_rel_ebd": "layer_norm",
    "position_biased_input": False,
    "pooler_hidden_size": 16,
}
GROUPED = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 8}
# The windows and DeBERTa's range of distances are shorter than the longest text.
FAMILIES = {
    "bert": {},
    "mpnet": {},
    "deberta-v2": DEBERTA_V3,
    "modernbert": {"local_attention": 6, "cls_token_id": 2, "sep_token_id": 3},
    "eurobert": GROUPED | {"mask_token_id": 4},
    "nomic_bert": {},
    "jina_embeddings_v3": {},
    "llama": GROUPED,
    "mistral": GROUPED | {"sliding_window": 5},
    "qwen2": GROUPED,
    "qwen3": GROUPED,
    "gemma3_text": GROUPED | {"sliding_window": 5, "use_bidirectional_attention": True},
}
WITH_HEADS = ("mpnet", "deberta-v2", "modernbert", "qwen3")
IS_VERSION_4 = transformers.__version__.startswith("4.")
if IS_VERSION_4:  # It lacks the others, or cannot replace their attention.
    FAMILIES = {name: FAMILIES[name] for name in ("bert", "mpnet", "deberta-v2", "qwen3")}


def network_of(family, auto="AutoModel", **settings):
    sizes = text_sizes(num_hidden_layers=2, initializer_range=0.2) | FAMILIES[family] | settings
    config = transformers.AutoConfig.for_model(family, **sizes)
    torch.manual_seed(0)
    return getattr(transformers, auto).from_config(config).eval()


def accelerated(network, **settings):
    with use_plan(plan := AccelerationPlan(Settings(**settings))):
        accelerate(network, tokenizer())
    assert plan.fallbacks == []
    return network


def tokens(texts, **how):
    return tokenizer()(texts, **{"padding": True, **how}, return_tensors="pt")


def rows_in_first_layer(network, inputs):
    """The number of rows that the network's first wide linear layer gets."""
    wide = (x for x in network.modules() if getattr(x, "out_features", 0) > 16)
    layer, rows = next(wide), []
    hook = layer.register_forward_pre_hook(lambda _, x: rows.append(x[0].shape[:-1].numel()))
    network(**inputs)
    hook.remove()
    return rows[0]


def assert_real_tokens_close(actual, expected, mask, tolerance=1e-4):
    for row, wanted, is_real in zip(actual, expected, mask != 0):
        torch.testing.assert_close(row[is_real], wanted, atol=tolerance, rtol=tolerance)
    assert len(actual) == len(expected) > 1


@pytest.fixture(autouse=True)
def _without_gradients():
    with torch.no_grad():
        yield


@pytest.mark.skipif(IS_VERSION_4, reason="it has fewer families")
def test_every_listed_family_is_tested_here():
    assert set(attention_interface.FAMILIES) <= set(FAMILIES)


@pytest.mark.parametrize("runtime", ["eager", "onnx"])
@pytest.mark.parametrize("family", FAMILIES)
def test_an_encoder_gives_each_text_its_own_states_from_the_real_tokens_alone(family, runtime):
    network, inputs = network_of(family), tokens(TEXTS)
    alone = [network(**tokens([text]))[0][0] for text in TEXTS]
    accelerated(network, runtime=runtime)
    assert_real_tokens_close(network(**inputs)[0], alone, inputs["attention_mask"])
    torch.testing.assert_close(network(**tokens(TEXTS[-1:]))[0][0], alone[-1], atol=1e-4, rtol=1e-4)
    if runtime == "eager":
        assert rows_in_first_layer(network, inputs) == inputs["attention_mask"].sum()


@pytest.mark.parametrize("family", [name for name in FAMILIES if name in WITH_HEADS])
def test_a_classifier_keeps_its_logits_and_its_loss(family):
    network, inputs = network_of(family, "AutoModelForSequenceClassification"), tokens(TEXTS)
    labels = torch.tensor([0, 1, 1, 0, 1])
    expected = network(**inputs, labels=labels)[:2]
    accelerated(network)
    torch.testing.assert_close(network(**inputs, labels=labels)[:2], expected, atol=1e-4, rtol=1e-4)
    assert rows_in_first_layer(network, inputs) == inputs["attention_mask"].sum()


@pytest.mark.parametrize(
    "how", [{"padding_side": "left"}, {"padding": "max_length", "max_length": 40}]
)
@pytest.mark.parametrize("family", ["deberta-v2", "mpnet", "qwen3"])
def test_padding_may_be_on_the_left_or_longer_than_any_text(family, how):
    network, inputs = network_of(family), tokens(TEXTS, **how)
    mask = inputs["attention_mask"]
    expected = [row[is_real] for row, is_real in zip(network(**inputs)[0], mask != 0)]
    assert_real_tokens_close(accelerated(network)(**inputs)[0], expected, mask)


@pytest.mark.parametrize("family", ["deberta-v2", "qwen3"])
def test_int8_stays_close_whether_or_not_threads_share_the_texts(family):
    network, inputs = network_of(family, initializer_range=0.05), tokens(TEXTS * 4)
    mask = inputs["attention_mask"]
    expected = [row[is_real] for row, is_real in zip(network(**inputs)[0], mask != 0)]
    accelerated(network, runtime="onnx", precision="int8")
    assert_real_tokens_close(network(**inputs)[0], expected, mask, tolerance=0.2)


def test_calls_that_ask_for_more_get_the_librarys_own_answer():
    network, inputs = network_of("qwen3"), tokens(TEXTS)
    calls = [{"output_hidden_states": True}, {"is_causal": False}, {"use_cache": True}]
    expected = [network(**inputs, **call) for call in calls]
    accelerated(network)
    for call, wanted in zip(calls, expected):
        actual = network(**inputs, **call)
        assert actual.keys() == wanted.keys()
        torch.testing.assert_close(actual[0], wanted[0])


def test_an_accelerated_model_can_be_pickled():
    network, inputs = accelerated(network_of("qwen3")), tokens(TEXTS)
    copy = pickle.loads(pickle.dumps(network))
    torch.testing.assert_close(copy(**inputs)[0], network(**inputs)[0])


@pytest.mark.parametrize(
    ("family", "settings", "reason"),
    [
        ("deberta-v2", {"share_att_key": False}, "not that of DeBERTa-v3"),
        ("deberta-v2", {"conv_kernel_size": 3}, "not that of DeBERTa-v3"),
        ("qwen3", {"rope_scaling": {"rope_type": "dynamic", "factor": 2.0}}, "a text's length"),
        ("qwen3", {"attn_implementation": "eager"}, "its attention is eager"),
    ],
)
def test_a_variant_that_it_does_not_cover_keeps_its_padding(family, settings, reason, caplog):
    network, inputs = network_of(family, **settings), tokens(TEXTS)
    with caplog.at_level(logging.INFO, "surehand"):
        accelerated(network)
    assert reason in caplog.text
    assert rows_in_first_layer(network, inputs) == inputs["input_ids"].numel()


def test_texts_stay_apart_after_a_handler_sets_the_attention_itself():
    network, inputs = network_of("qwen3"), tokens(TEXTS)
    alone = [network(**tokens([text]))[0][0] for text in TEXTS]
    accelerated(network).set_attn_implementation("sdpa")
    assert_real_tokens_close(network(**inputs)[0], alone, inputs["attention_mask"])


def test_a_model_that_keeps_its_padding_keeps_its_attention(monkeypatch):
    monkeypatch.setattr(torch, "compile", lambda module, **_: module)
    assert accelerated(network_of("qwen3"), runtime="compile").config._attn_implementation == "sdpa"


@pytest.mark.parametrize("texts", [TEXTS, TEXTS[:1]])
def test_a_model_class_of_the_users_gets_its_arguments_and_gives_its_own_type(texts):
    class TwoHeads(transformers.Qwen3ForSequenceClassification):
        def forward(self, input_ids, attention_mask, negated=False):
            first = self.model(input_ids=input_ids, attention_mask=attention_mask)[0][:, 0]
            return -first if negated else first

    network, inputs = TwoHeads(network_of("qwen3").config).eval(), tokens(texts)
    expected = network(**inputs)
    accelerated(network)
    torch.testing.assert_close(network(**inputs), expected)
    torch.testing.assert_close(network(**inputs, negated=True), -expected)


@pytest.mark.skipif(IS_VERSION_4, reason="torch cannot trace its masks for decoders")
def test_onnx_takes_the_whole_model_if_load_goes_on_to_change_the_attention():
    network, inputs = network_of("qwen3"), tokens(TEXTS)
    alone = [network(**tokens([text]))[0][0] for text in TEXTS]
    with use_plan(AccelerationPlan(Settings(runtime="onnx"))):
        accelerate(network, tokenizer()).set_attn_implementation("eager")
    assert_real_tokens_close(network(**inputs)[0], alone, inputs["attention_mask"])


def test_the_first_call_that_misses_the_chosen_precision_is_logged(caplog):
    network, inputs = accelerated(network_of("bert"), precision="int8"), tokens(TEXTS)
    with torch.no_grad():
        network(**inputs)
        assert "by name" not in caplog.text
        for _ in range(2):
            network(inputs["input_ids"], inputs["attention_mask"])
    assert caplog.text.count("by name") == 1


def test_files_that_were_prepared_with_padding_are_still_used(tmp_path, monkeypatch):
    def load(keeps):
        with use_plan(plan := AccelerationPlan(Settings(runtime="onnx"), "cpu", tmp_path, keeps)):
            network = accelerate(network_of("mpnet"), tokenizer())
        assert plan.fallbacks == []
        return network

    with monkeypatch.context() as patch:
        patch.delitem(bert_layers.PARTS, "mpnet")
        expected = load(keeps=True)(**tokens(TEXTS))[0]
    monkeypatch.setattr(onnx_export, "export", None)
    torch.testing.assert_close(load(keeps=False)(**tokens(TEXTS))[0], expected)
