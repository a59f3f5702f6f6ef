"""`Embedder` and `Reranker`, compared with sentence-transformers' own answers."""

import json
import shutil

import numpy as np
import pytest
import torch
import transformers
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.sentence_transformer.modules import Pooling, StaticEmbedding

from support.huggingface_models import text_model
from support.items import refusal
from support.precisions import assert_serves_in, client_in
from support.servers import REPO, pack, serve
from surehand import Embedder, Reranker, place
from surehand.core.engine.discovery import HandlerFile
from surehand.models import catalog
from surehand.repository.hub import download
from surehand.testing import Client, SetupError

QUERY = "How many people live in Berlin?"
TEXTS = [
    "Berlin has 3.5 million inhabitants.",
    "Yes",
    "",
    "The museum is closed on Mondays, and its café opens at ten. " * 4,
    "/srv/pictures/cat.png",
    "東京 🙂",
]
PAIRS = [[QUERY, text] for text in TEXTS]
TINY = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}


@pytest.fixture(scope="module")
def embedder_dir():
    return download("sentence-transformers/all-MiniLM-L6-v2")


@pytest.fixture(scope="module")
def reranker_dir():
    return download("cross-encoder/ms-marco-MiniLM-L6-v2")


@pytest.fixture(scope="module")
def encoder(embedder_dir):
    return SentenceTransformer(str(embedder_dir), device="cpu")


@pytest.fixture(scope="module")
def cross_encoder(reranker_dir):
    return CrossEncoder(str(reranker_dir), device="cpu")


@pytest.fixture(scope="module")
def embedder(embedder_dir):
    return Client(Embedder, embedder_dir, device="cpu")


@pytest.fixture(scope="module")
def reranker(reranker_dir):
    return Client(Reranker, reranker_dir, device="cpu")


def assert_as_alone(answers, method, items, atol=1e-5, **arguments):
    alone = [method([item], **arguments)[0] for item in items]
    np.testing.assert_allclose(answers, alone, atol=atol, rtol=1e-5)


def tiny_bert(cls, folder, tokenizer_dir, padding_side="right", **config):
    torch.manual_seed(0)
    sizes = {**TINY, "num_attention_heads": 1, "initializer_range": 0.5}
    cls(transformers.BertConfig(**sizes, **config)).save_pretrained(folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(tokenizer_dir, padding_side=padding_side)
    tokenizer.save_pretrained(folder)
    return str(folder)


@pytest.mark.parametrize(
    "parameters",
    [
        {},
        {"truncate_dim": 32},
        {"truncate_dim": 32, "normalize_embeddings": True},
        {"prompt": "q: "},
    ],
)
def test_a_vector_is_the_librarys_own(embedder, encoder, parameters):
    assert_as_alone(embedder.predict(TEXTS, **parameters), encoder.encode, TEXTS, **parameters)


def test_a_score_is_the_librarys_own(reranker, cross_encoder):
    as_objects = [{"text": QUERY, "text_pair": text} for text in TEXTS]
    for items, parameters in ((PAIRS, {}), (as_objects, {}), (TEXTS, {"query": QUERY})):
        assert_as_alone(reranker.predict(items, **parameters), cross_encoder.predict, PAIRS)


def test_one_requests_activation_does_not_reach_the_next(reranker):
    squashed = reranker.predict(PAIRS, function_to_apply="sigmoid")
    assert squashed == pytest.approx(torch.tensor(reranker.predict(PAIRS)).sigmoid().tolist())


def test_texts_share_a_pass_within_the_token_budget(embedder):
    shapes = []
    hook = embedder.handler.model.register_forward_pre_hook(
        lambda _, given: shapes.append(given[0]["input_ids"].shape)
    )
    embedder.predict(TEXTS * 8)
    hook.remove()
    assert max(rows for rows, _ in shapes) > 8
    assert max(rows * length for rows, length in shapes) <= embedder.handler.max_batch_cost


def test_saved_prompts(embedder_dir, tmp_path):
    prompts = {"query": "question: ", "document": "passage: "}
    model = SentenceTransformer(str(embedder_dir), prompts=prompts)
    model.save(str(tmp_path), create_model_card=False)
    client = Client(Embedder, tmp_path)
    assert_as_alone(client.predict(TEXTS, task="document"), model.encode_document, TEXTS)
    assert_as_alone(client.predict(TEXTS, prompt_name="query"), model.encode_query, TEXTS)


def test_a_model_that_sees_its_padding_gets_none(embedder_dir, tmp_path):
    folder = tiny_bert(transformers.BertModel, tmp_path, embedder_dir, padding_side="left")
    model = SentenceTransformer(folder)
    assert not np.allclose(model.encode(TEXTS)[1], model.encode(TEXTS[1]), atol=1e-3)
    assert_as_alone(Client(Embedder, folder).predict(TEXTS), model.encode, TEXTS)


def test_several_labels_and_padding_on_the_left(reranker_dir, tmp_path):
    cls = transformers.BertForSequenceClassification
    folder = tiny_bert(cls, tmp_path, reranker_dir, padding_side="left", num_labels=3)
    answers = Client(Reranker, folder).predict(PAIRS, function_to_apply="softmax")
    assert_as_alone(answers, CrossEncoder(folder).predict, PAIRS, apply_softmax=True)


def test_static_embeddings(embedder_dir, tmp_path):
    tokenizer = transformers.AutoTokenizer.from_pretrained(embedder_dir)
    model = SentenceTransformer(modules=[StaticEmbedding(tokenizer, embedding_dim=8)])
    model.save(str(tmp_path), create_model_card=False)
    assert_as_alone(Client(Embedder, tmp_path).predict(TEXTS), model.encode, TEXTS)


def test_a_long_text_is_truncated_as_the_library_does(embedder, encoder, reranker, cross_encoder):
    long = TEXTS[3] * 1000
    assert_as_alone(embedder.predict([long]), encoder.encode, [long])
    assert_as_alone(reranker.predict([[QUERY, long]]), cross_encoder.predict, [[QUERY, long]])


def test_max_length(embedder_dir, encoder):
    client = Client(Embedder, embedder_dir, options={"max_length": 5})
    assert_as_alone(client.predict(["one two three four five"]), encoder.encode, ["one two three"])
    with pytest.raises(SetupError, match="at most 512"):
        Client(Embedder, embedder_dir, options={"max_length": 513})


@pytest.mark.parametrize(
    ("client", "item", "parameters", "reason"),
    [
        ("embedder", None, {}, "expected text"),
        ("embedder", ["a", "b"], {}, "expected text"),
        ("embedder", {"image": "cat.png"}, {}, "expected text"),
        ("embedder", "a\ud800", {}, "surrogate"),
        ("embedder", "a", {"prompt": "\ud800"}, "surrogate"),
        ("embedder", "a", {"prompt_name": "querry"}, 'Did you mean "query"'),
        ("embedder", "a", {"prompt_name": "query", "prompt": "q: "}, "not both"),
        ("embedder", "a", {"truncate_dim": 0}, "1 or more"),
        ("reranker", "a", {}, "query as a parameter"),
        ("reranker", ["a", "b"], {"query": "c"}, "query as a parameter"),
        ("reranker", ["a", "b", "c"], {}, "a list of 2"),
        ("reranker", ["a", 1], {}, "expected text"),
        ("reranker", ["a", "\ud800"], {}, "surrogate"),
    ],
)
def test_a_bad_request_gets_a_400(request, client, item, parameters, reason):
    assert reason in refusal(request.getfixturevalue(client), item, **parameters)


def test_a_model_that_would_open_paths_and_urls_is_refused(embedder_dir, tmp_path):
    sizes = {**TINY, "num_attention_heads": 1}
    config = transformers.CLIPConfig(text_config=sizes, vision_config=sizes)
    transformers.CLIPModel(config).save_pretrained(tmp_path)
    tokenizer = transformers.CLIPTokenizer()
    transformers.CLIPProcessor(transformers.CLIPImageProcessor(), tokenizer).save_pretrained(
        tmp_path
    )
    with pytest.raises(SetupError, match="takes more than text"):
        Client(Embedder, tmp_path)


def test_a_folders_code_runs_only_when_asked_for(embedder_dir, tmp_path):
    folder, mark = shutil.copytree(embedder_dir, tmp_path / "model"), tmp_path / "ran"
    (folder / "own_step.py").write_text(
        "from sentence_transformers.sentence_transformer.modules import Normalize\n"
        f"open({str(mark)!r}, 'w').close()\n"
        "class Step(Normalize): pass\n"
    )
    modules = json.loads((folder / "modules.json").read_text())
    modules[-1]["type"] = "own_step.Step"
    (folder / "modules.json").write_text(json.dumps(modules))
    with pytest.raises(SetupError, match="trust_remote_code"):
        Client(Embedder, folder)
    assert not mark.exists()
    Client(Embedder, folder, options={"trust_remote_code": True})
    assert mark.exists()


def test_an_embedder_is_not_given_a_random_head_to_rerank_with(embedder_dir):
    with pytest.raises(SetupError, match="not a cross-encoder"):
        Client(Reranker, embedder_dir)


def test_recognition(embedder_dir, reranker_dir, tmp_path):
    classifier = tmp_path / "classifier"
    tiny_bert(transformers.BertForSequenceClassification, classifier, reranker_dir, num_labels=1)
    CrossEncoder(str(classifier)).save(str(tmp_path / "saved"), create_model_card=False)
    folders = (embedder_dir, reranker_dir, tmp_path / "saved")
    chosen = [catalog.choose(folder, "it").class_name for folder in folders]
    assert chosen == ["Embedder", "Reranker", "Reranker"]
    assert catalog.recognise_sentence_transformers(classifier) is None


@pytest.mark.parametrize(
    ("cls", "folder"), [(SentenceTransformer, "embedder_dir"), (CrossEncoder, "reranker_dir")]
)
def test_place_moves_the_wrapper(request, cls, folder):
    model = place(cls(str(request.getfixturevalue(folder)), device="cpu").train(), "meta")
    assert model.device.type == "meta"
    assert {each.is_meta for each in (*model.parameters(), *model.buffers())} == {True}
    assert not any(each.training for each in model.modules())


def test_the_handlers_to_copy(embedder_dir, encoder, reranker_dir):
    client = Client(HandlerFile(REPO / "handlers/embedder.py")(), embedder_dir)
    vectors = [each["embedding"] for each in client.predict(TEXTS, truncate_dim=8)]
    assert_as_alone(vectors, encoder.encode, TEXTS, truncate_dim=8, normalize_embeddings=True)
    client = Client(HandlerFile(REPO / "handlers/reranker.py")(), reranker_dir)
    assert [each["relevant"] for each in client.predict(TEXTS[:2], query=QUERY)] == [True, False]


def test_a_folder_serves_with_no_code(embedder_dir, encoder):
    texts = {"name": "text", "datatype": "BYTES", "shape": [len(TEXTS)], "data": TEXTS}
    with serve(embedder_dir) as server:
        assert_as_alone(server.predict(TEXTS), encoder.encode, TEXTS)
        (output,) = server.post("/v2/models/{}/infer", json={"inputs": [texts]}).json()["outputs"]
    assert (output["datatype"], output["shape"]) == ("FP32", [len(TEXTS), 384])


def test_a_folder_packs_for_torchserve(reranker_dir, cross_encoder, tmp_path):
    pairs = {"name": "pairs", "datatype": "BYTES", "shape": [len(PAIRS), 2], "data": PAIRS}
    archive = pack(reranker_dir, tmp_path / "out")
    with serve(archive, host="torchserve") as server:
        assert_as_alone(server.predict(TEXTS, query=QUERY), cross_encoder.predict, PAIRS)
        (output,) = server.post("/v2/models/{}/infer", json={"inputs": [pairs]}).json()["outputs"]
    assert_as_alone(output["data"], cross_encoder.predict, PAIRS)


def test_a_text_is_tokenised_once(embedder, reranker, monkeypatch):
    for client, items in ((embedder, TEXTS), (reranker, PAIRS[:2])):
        expected = client.predict(items)
        monkeypatch.setattr(client.handler.model, "preprocess", None)
        assert client.predict(items) == expected


@pytest.mark.parametrize(("precision", "least_cosine"), [("float32", 0.99999), ("int8", 0.97)])
def test_an_embedder_on_onnx_runtime(embedder_dir, encoder, precision, least_cosine, caplog):
    client = Client(Embedder, embedder_dir, device="cpu", runtime="onnx", precision=precision)
    vectors = np.array(client.predict(TEXTS))
    assert (vectors * encoder.encode(TEXTS)).sum(1).min() > least_cosine
    assert "Falling back" not in caplog.text


@pytest.mark.parametrize(("runtime", "threads"), [("onnx", 1), ("eager", 2)])
def test_pooling_wakes_no_thread_beside_onnx_runtime(embedder_dir, runtime, threads, monkeypatch):
    seen, forward = [], Pooling.forward
    monkeypatch.setattr(
        Pooling, "forward", lambda *x, **y: seen.append(torch.get_num_threads()) or forward(*x, **y)
    )
    client = Client(Embedder, embedder_dir, device="cpu", runtime=runtime, threads=2)
    seen.clear()
    client.predict(TEXTS[:2])
    client.predict(TEXTS[:2], prompt="Find: ")
    assert set(seen) == {threads}
    assert torch.get_num_threads() == 2


@pytest.mark.parametrize("precision", ["bfloat16", "float16"])
def test_both_handlers_in_half_precision(embedder_dir, reranker_dir, encoder, reranker, precision):
    vectors = assert_serves_in(precision, Embedder, embedder_dir, TEXTS[:2])
    np.testing.assert_allclose(vectors, encoder.encode(TEXTS[:2]), atol=0.01)
    scores = assert_serves_in(precision, Reranker, reranker_dir, PAIRS[:2])
    np.testing.assert_allclose(scores, reranker.predict(PAIRS[:2]), atol=0.2)


def test_a_model_that_is_no_plain_encoder_in_half_precision(embedder_dir, tmp_path):
    tokenizer = transformers.AutoTokenizer.from_pretrained(embedder_dir)
    model = SentenceTransformer(modules=[StaticEmbedding(tokenizer, embedding_dim=8)], device="cpu")
    model.save(str(tmp_path))
    client = client_in("bfloat16", Embedder, tmp_path)
    assert next(client.handler.model.parameters()).dtype == torch.bfloat16
    np.testing.assert_allclose(client.predict(TEXTS[:2]), model.encode(TEXTS[:2]), atol=0.03)


def test_half_precision_does_not_batch_a_model_that_padding_changes():
    sizes = {"hidden_size": 384, "embedding_size": 384, "initializer_range": 0.02}
    client = client_in("bfloat16", Embedder, text_model("ConvBertModel", **sizes))
    assert client.handler.model.transformers_model.dtype == torch.bfloat16
    assert client.predict(["a film", TEXTS[3]])[0] == client.predict(["a film"])[0]
    assert not client.handler._pads_safely


def test_a_parameter_inside_a_pair_is_refused(reranker):
    pair = {"text": QUERY, "text_pair": "Yes", "function_to_apply": "sigmoid"}
    assert "no effect inside an item" in refusal(reranker, pair)
