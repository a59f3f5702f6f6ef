"""SetFit, sparse encoders and damaged embedders, compared with their libraries' own answers."""

import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from sentence_transformers import CrossEncoder, SentenceTransformer, SparseEncoder
from sentence_transformers.sentence_transformer.modules import Router
from sentence_transformers.sparse_encoder.modules import SparseStaticEmbedding
from setfit import SetFitModel

import surehand
from support.huggingface_models import (
    POSITIONS,
    TEXTS,
    close_to,
    drop_weights,
    edit_json,
    refusal,
    text_model,
    tokenizer,
)
from support.precisions import assert_serves_in
from support.servers import REPO
from support.tuned_models import new_folder, sentence_model, setfit, sparse_encoder
from surehand import Embedder, Reranker
from surehand.core.engine.discovery import HandlerFile
from surehand.models.catalog import choose
from surehand.testing import Client, SetupError

MULTI_LABEL = [[0, 1, 1], [1, 0, 0], [1, 1, 0], [0, 0, 1], [0, 1, 0]]


def served(folder, **settings):
    return Client(getattr(surehand, choose(folder, "it").class_name), folder, **settings)


def saved(model):
    folder = new_folder()
    model.save(str(folder))
    return folder


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"labels": None},
        {"labels": None, "targets": ["no", "yes", "no", "no", "yes"]},
        {"normalize_embeddings": True},
        {"multi_target_strategy": "one-vs-rest", "targets": MULTI_LABEL},
        {"multi_target_strategy": "multi-output", "targets": MULTI_LABEL},
        {"use_differentiable_head": True, "head_params": {"out_features": 3}},
    ],
    ids=lambda settings: "-".join(settings) or "usual",
)
def test_setfit_answers_as_its_library_does(settings):
    folder = setfit(**settings)
    client, model = served(folder), SetFitModel.from_pretrained(str(folder))
    assert client.predict(TEXTS) == close_to(model.predict(TEXTS))
    assert client.predict(TEXTS, method="predict_proba") == close_to(model.predict_proba(TEXTS))


def test_an_older_setfit_folder_has_only_a_head():
    folder = setfit(labels=None)
    (folder / "config_setfit.json").unlink()
    assert served(folder).predict(TEXTS) == SetFitModel.from_pretrained(str(folder))(TEXTS).tolist()


def test_a_setfit_folder_without_its_head_is_refused():
    folder = setfit()
    (folder / "model_head.pkl").write_bytes((folder / "model_head.pkl").read_bytes()[:400])
    with pytest.raises(SetupError, match=r"model_head\.pkl cannot be loaded"):
        served(folder)
    (folder / "model_head.pkl").unlink()
    with pytest.raises(SetupError, match=r"has no model_head\.pkl"):
        served(folder)


def as_entries(vectors):
    rows = (row.to_dense() for row in vectors)
    return [{"indices": row.nonzero()[:, 0].tolist(), "values": row[row != 0]} for row in rows]


def splade_with_static_queries():
    documents = SparseEncoder(text_model("BertForMaskedLM"), device="cpu")
    queries = SparseStaticEmbedding(documents.tokenizer)
    router = Router.for_query_document(query_modules=[queries], document_modules=list(documents))
    return saved(SparseEncoder(modules=[router], device="cpu"))


def autoencoder():
    return saved(SparseEncoder(str(saved(sentence_model())), device="cpu"))


@pytest.mark.parametrize("save", [sparse_encoder, splade_with_static_queries, autoencoder])
def test_a_sparse_vector_is_the_librarys_own(save):
    folder = save()
    client, model = served(folder), SparseEncoder(str(folder), device="cpu")
    for parameters, encode in (
        ({}, model.encode),
        ({"task": "query"}, model.encode_query),
        ({"max_active_dims": 3}, lambda text: model.encode(text, max_active_dims=3)),
    ):
        expected = as_entries(map(encode, TEXTS))
        assert client.predict(TEXTS, **parameters) == close_to(expected)
    assert "1 or more" in refusal(client, "a", max_active_dims=0)


def test_a_dense_model_is_not_given_random_sparse_layers():
    with pytest.raises(SetupError, match="no sparse encoder"):
        Client(surehand.SparseEmbedder, saved(sentence_model()))


def test_both_take_half_precision():
    mild = SparseEncoder(text_model("BertForMaskedLM", initializer_range=0.1), device="cpu")
    assert assert_serves_in("bfloat16", surehand.SparseEmbedder, saved(mild))[0]["values"]
    folder = setfit()
    SentenceTransformer(text_model("BertModel", initializer_range=0.1)).save(str(folder))
    assert assert_serves_in("bfloat16", surehand.SetFitClassifier, folder)[0] in "bad fair good"


def test_the_handlers_to_copy():
    client = Client(HandlerFile(REPO / "handlers/sparse_embedder.py")(), sparse_encoder())
    assert set(client.predict(["a film"])[0]) <= set(tokenizer().get_vocab())
    client = Client(HandlerFile(REPO / "handlers/setfit_classifier.py")(), setfit())
    assert client.predict(TEXTS[:2]) == [{"label": "bad"}, {"label": "fair"}]


def test_an_embedder_whose_weights_have_a_prefix_is_refused():
    file = saved(sentence_model()) / "model.safetensors"
    weights = {f"_orig_mod.{name}": each.clone() for name, each in load_file(file).items()}
    save_file(weights, file, {"format": "pt"})
    with pytest.raises(SetupError, match=r"would be random\. They were saved under .*_orig_mod"):
        served(file.parent)


@pytest.mark.parametrize("part", ["bert.encoder.layer.0.output", "bert.pooler", "classifier"])
def test_a_reranker_with_missing_weights_is_refused(part):
    folder = saved(CrossEncoder(text_model("BertForSequenceClassification", num_labels=1)))
    drop_weights(folder, part)
    with pytest.raises(SetupError, match=f"no weights for {part}"):
        served(folder)


def test_an_embedder_needs_no_pooler():
    folder = Path(text_model("BertForMaskedLM"))
    expected = SentenceTransformer(str(folder)).encode(TEXTS)
    assert Client(Embedder, folder).predict(TEXTS) == close_to(expected)


@pytest.mark.parametrize(
    ("handler", "cls", "architecture", "item"),
    [
        (Embedder, SentenceTransformer, "RobertaModel", "a film " * 99),
        (Reranker, CrossEncoder, "RobertaForSequenceClassification", ["who?", "a film " * 99]),
    ],
    ids=["Embedder", "Reranker"],
)
def test_a_long_text_is_cut_to_the_positions_that_the_network_has(handler, cls, architecture, item):
    model = cls(text_model(architecture, tokenizer(limit=10**30), num_labels=1), device="cpu")
    client = Client(handler, saved(model))
    model.max_seq_length = POSITIONS - 1
    expected = (model.encode if handler is Embedder else model.predict)([item])
    assert client.predict([item]) == close_to(expected)


def test_a_network_with_rotary_positions_keeps_its_saved_length():
    folder = saved(SentenceTransformer(text_model("LlamaModel"), device="cpu"))
    edit_json(folder / "sentence_bert_config.json", max_seq_length=2 * POSITIONS)
    model, text = SentenceTransformer(str(folder)), "a film " * 99
    assert model.preprocess([text])["input_ids"].shape == torch.Size([1, 2 * POSITIONS])
    assert served(folder).predict([text]) == close_to(model.encode([text]))


def test_a_missing_subfolder_is_named():
    folder = saved(sentence_model())
    shutil.rmtree(folder / "1_Pooling")
    with pytest.raises(SetupError, match='no subfolder "1_Pooling"'):
        served(folder)


def test_an_embedder_with_a_chat_template_runs_without_padding():
    words = tokenizer(chat_template="{% for each in messages %}{{ each.content }}{% endfor %}")
    start = text_model("Qwen3Model", words, num_key_value_heads=1, head_dim=8)
    library = SentenceTransformer(start, device="cpu")
    assert "message" in library.modalities
    client, rows = Client(Embedder, saved(library), device="cpu"), []
    layer = client.handler.model.transformers_model.layers[0].mlp
    layer.register_forward_pre_hook(lambda _, given: rows.append(given[0].shape[:-1].numel()))
    assert client.predict(TEXTS) == close_to(library.encode(TEXTS).tolist())
    assert rows[-1] == library.preprocess(TEXTS)["attention_mask"].sum()
