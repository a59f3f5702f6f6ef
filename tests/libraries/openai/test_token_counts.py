"""Which ready-made handlers do a task, and that they count the tokens that their models read."""

import pytest
import torch
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer.modules import StaticEmbedding
from transformers import AutoModelForSequenceClassification

from support.huggingface_models import POSITIONS, text_model, tokenizer
from surehand import AnyPipeline, Client, Embedder, Reranker, SimpleRepresentation, TextClassifier
from surehand.core.engine.stepper import usage_of
from surehand.core.tasks import tasks_of

TEXTS = ["a bad film", "", "the film was long " * POSITIONS]


def counted_and_read(handler, item, **parameters):
    """The handler's count, and the number of ids that reached the model's table of words."""
    value = handler.preprocess(item)
    handler.cost(value)
    handler.predict([value], **parameters)  # The first call also runs probes.
    modules = getattr(handler.model, "model", handler.model).modules()
    tables = (torch.nn.Embedding, torch.nn.EmbeddingBag)
    table, read = next(each for each in modules if isinstance(each, tables)), []
    with table.register_forward_pre_hook(lambda _, given: read.append(given[0].numel())):
        (answer,) = handler.predict([value], **parameters)
    return usage_of(handler, value, answer).prompt_tokens, sum(read)


def loaded(cls, folder):
    return Client(cls, folder, device="cpu").handler


@pytest.fixture(autouse=True)
def _without_gradients():
    with torch.no_grad():
        yield


@pytest.fixture(scope="module")
def embedder(folders):
    return loaded(Embedder, folders["embedder"])


@pytest.mark.parametrize(
    "parameters",
    [
        {},
        {"prompt": "so so so "},
        {"prompt_name": "query"},
        {"task": "query"},
        {"task": "document"},
        {"task": "document", "prompt_name": "query"},
    ],
)
def test_an_embedder_counts_its_prompt_and_not_what_it_cuts(embedder, parameters):
    counted, read = zip(*(counted_and_read(embedder, text, **parameters) for text in TEXTS))
    assert counted == read
    assert counted[-1] == POSITIONS


def test_a_default_prompt_is_counted(tmp_path):
    prompts = {"prompts": {"own": "who was in "}, "default_prompt_name": "own"}
    SentenceTransformer(text_model("BertModel"), **prompts).save(
        str(tmp_path), create_model_card=False
    )
    assert counted_and_read(loaded(Embedder, tmp_path), "a film") == (7, 7)


def test_static_embeddings_count_no_special_tokens_and_cut_nothing(tmp_path):
    static = StaticEmbedding(tokenizer().backend_tokenizer, embedding_dim=4)
    SentenceTransformer(modules=[static]).save(str(tmp_path), create_model_card=False)
    assert counted_and_read(loaded(Embedder, tmp_path), TEXTS[-1]) == (4 * POSITIONS,) * 2


@pytest.mark.parametrize(
    ("cls", "parameters"), [(Reranker, {}), (Reranker, {"prompt": "so "}), (TextClassifier, {})]
)
def test_a_cross_encoder_counts_the_query_and_the_document(folders, cls, parameters):
    handler = loaded(cls, folders["reranker"])
    assert tasks_of(handler) == {"rerank"}
    for text in TEXTS:
        counted, read = counted_and_read(handler, ("who sang", text), **parameters)
        assert counted == read


def test_simple_representation_counts_its_tokens():
    handler = loaded(SimpleRepresentation, text_model("BertModel"))
    assert tasks_of(handler) == {"embeddings"}
    assert counted_and_read(handler, "a bad film") == (5, 5)


def test_a_subclass_that_gives_the_model_another_text_has_no_count(folders):
    class Rewriting(Embedder):
        def predict(self, texts):
            return super().predict([text + " so long" for text in texts])

    handler = loaded(Rewriting, folders["embedder"])
    value = handler.preprocess("a film")
    handler.cost(value)
    assert usage_of(handler, value, handler.predict([value])[0]) is None


@pytest.mark.parametrize("cls", [Reranker, TextClassifier, AnyPipeline])
def test_a_classifier_with_several_labels_does_none_of_the_tasks(cls):
    folder = text_model("BertForSequenceClassification", num_labels=3)
    assert tasks_of(loaded(cls, folder)) == set()


@pytest.mark.parametrize(("labels", "tasks"), [(1, {"rerank"}), (3, set())])
def test_a_classifier_that_loads_its_own_model_reranks_only_with_one_label(labels, tasks):
    class OwnLoad(TextClassifier):
        examples = ()

        def load(self, model_dir, device):
            return AutoModelForSequenceClassification.from_pretrained(model_dir)

    folder = text_model("BertForSequenceClassification", num_labels=labels)
    assert tasks_of(loaded(OwnLoad, folder)) == tasks
