"""sentence-transformers and SetFit models, compared with `encode` and `predict`."""

import shutil
from dataclasses import replace

from conformance.case import LONG_TEXT, Case
from support import huggingface_models as tiny
from support.huggingface_models import POSITIONS, TEXTS

_PAIRS = {
    "items": [["who sang?", text] for text in TEXTS],
    "overlong": [["who?", LONG_TEXT], [LONG_TEXT, LONG_TEXT]],
    "empty": [["", ""], ["who?", ""]],
}


def _open(kind, folder):
    import sentence_transformers

    return getattr(sentence_transformers, kind)(str(folder), device="cpu")


def _saved(kind, architecture, change=lambda model: None, **settings):
    def save(root):
        base = shutil.move(tiny.text_model(architecture, **settings), root / "base")
        model = _open(kind, base)
        change(model)
        model.save(str(root / "model"), create_model_card=False)
        if not (root / "model/adapter_config.json").exists():
            shutil.rmtree(base)
        return root / "model"

    return save


def _library(kind, ask, limit=POSITIONS):
    def library(folder):
        model = _open(kind, folder)
        model.max_seq_length = limit
        return lambda item: ask(model, item)

    return library


def _add_dense_layer(model):
    from sentence_transformers.sentence_transformer.modules import Dense

    model.append(Dense(16, 8))


def _add_lora(model):
    import peft

    model.add_adapter(peft.LoraConfig(r=4, lora_alpha=32, init_lora_weights=False))


def _claim_too_much(model):
    model.max_seq_length = 512


def _encode(model, text):
    return model.encode(text)


def _score(model, pair):
    return model.predict([pair])[0]


def _encode_sparsely(model, text):
    vector = model.encode(text).coalesce()
    return {"indices": vector.indices()[0], "values": vector.values()}


def _setfit_model(root):
    from setfit import SetFitModel
    from sklearn.linear_model import LogisticRegression

    body = _open("SentenceTransformer", tiny.text_model("BertModel"))
    head = LogisticRegression(C=1000).fit(body.encode(TEXTS), [0, 1, 2, 0, 1])
    SetFitModel(body, head, labels=["good", "bad", "news"]).save_pretrained(root / "model")
    return root / "model"


def _setfit(folder):
    from setfit import SetFitModel

    return SetFitModel.from_pretrained(str(folder)).predict


_CASES = {
    "embedder": Case(
        "Embedder",
        _saved("SentenceTransformer", "BertModel", _add_dense_layer),
        _library("SentenceTransformer", _encode),
        unused="pooler",
    ),
    "roberta-embedder-claiming-too-much": Case(
        "Embedder",
        _saved("SentenceTransformer", "RobertaModel", _claim_too_much),
        _library("SentenceTransformer", _encode, POSITIONS - 1),
        unused="pooler",
        is_packed=False,
    ),
    "lora-embedder": Case(
        "Embedder",
        _saved("SentenceTransformer", "BertModel", _add_lora),
        _library("SentenceTransformer", _encode),
        unused="pooler",
    ),
    "reranker": Case(
        "Reranker",
        _saved("CrossEncoder", "BertForSequenceClassification", num_labels=1),
        _library("CrossEncoder", _score),
        **_PAIRS,
    ),
    "roberta-reranker-claiming-too-much": Case(
        "Reranker",
        _saved("CrossEncoder", "RobertaForSequenceClassification", _claim_too_much, num_labels=1),
        _library("CrossEncoder", _score, POSITIONS - 1),
        is_packed=False,
        **_PAIRS,
    ),
    "sparse-encoder": Case(
        "SparseEmbedder",
        _saved("SparseEncoder", "BertForMaskedLM"),
        _library("SparseEncoder", _encode_sparsely),
    ),
    "setfit": Case("SetFitClassifier", _setfit_model, _setfit, unused="pooler"),
}
CASES = {name: replace(case, environment="sentence-transformers") for name, case in _CASES.items()}
