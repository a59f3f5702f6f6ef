import pytest
from scipy.special import softmax

from support.simple_models import (
    BAD_TEXTS,
    assert_refused,
    handler_in,
    predict_alone,
    pretrained,
    sentences,
    tagger,
)
from surehand import SimpleNER
from surehand.testing import Client

# "\u200b" is a word with no tokens, and "rains" one with several.
TEXTS = [*sentences(1, 4, 11, 25, 90), " Ada  rains\tin \u200b London.", "/etc/hostname"]


@pytest.fixture(scope="module")
def folder():
    return tagger()[1]


@pytest.fixture(scope="module")
def client(folder):
    return Client(SimpleNER, folder)


@pytest.mark.parametrize("max_batch_size", [1, 64])
@pytest.mark.parametrize("architecture", ["bert", "roberta", "mobilebert", "xlnet"])
def test_each_word_gets_the_library_s_tag(architecture, max_batch_size):
    wrapper, folder = tagger(architecture)
    tags, logits = predict_alone(wrapper, TEXTS)
    client = Client(SimpleNER, folder, max_batch_size=max_batch_size)
    answers = client.predict(TEXTS, ignore_labels=[])
    assert [[{each["word"]: each["entity"]} for each in answer] for answer in answers] == tags
    for text, answer, words in zip(TEXTS, answers, logits, strict=True):
        assert answer
        for entity, word in zip(answer, words, strict=True):
            assert text[entity["start"] : entity["end"]] == entity["word"]
            first_token = word[entity["word"]][0]
            assert entity["score"] == pytest.approx(softmax(first_token).max(), abs=1e-4)


def test_a_list_of_words_is_not_split_again(client):
    words = ["ada lovelace", "wrote", "notes"]
    (tags,), _ = predict_alone(client.handler.model, [words], split_on_space=False)
    (answer,) = client.predict([words], ignore_labels=[])
    assert [{each["word"]: each["entity"]} for each in answer] == tags
    assert [(each["index"], each["start"]) for each in answer] == [(0, None), (1, None), (2, None)]


def test_words_outside_any_entity_are_left_out(client):
    every = [each for answer in client.predict(TEXTS, ignore_labels=[]) for each in answer]
    kept = [each for answer in client.predict(TEXTS) for each in answer]
    assert kept == [each for each in every if each["entity"] != "O"] != every


def test_the_words_of_one_entity_are_joined(client):
    tags = ["B-PER", "I-PER", "B-PER", "O", "I-LOC", "I-PER"]
    entities = [
        {"entity": tag, "score": at / 10, "word": str(at), "start": 2 * at, "end": 2 * at + 1}
        for at, tag in enumerate(tags)
    ]
    groups = client.handler.postprocess(entities, "simple")
    assert [tuple(group.values()) for group in groups] == [
        ("PER", 0.05, "0 1", 0, 3),
        ("PER", 0.2, "2", 4, 5),
        ("LOC", 0.4, "4", 8, 9),
        ("PER", 0.5, "5", 10, 11),
    ]


def test_words_past_the_window_get_no_tag(client):
    (answer,) = client.predict(["rain " * 1_000_000], ignore_labels=[])
    assert len(answer) == 30


@pytest.mark.parametrize(("item", "reason"), [*BAD_TEXTS, ([], "empty"), (["ada", 3], "expected")])
def test_a_bad_item_is_refused(client, item, reason):
    assert_refused(client, item, reason)


def test_a_plain_transformers_folder_keeps_its_own_tags():
    folder = pretrained("bert", "ForTokenClassification", id2label={0: "NOUN", 1: "VERB"})
    (answer,) = Client(SimpleNER, folder).predict(sentences(25))
    assert {each["entity"] for each in answer} in ({"NOUN"}, {"VERB"}, {"NOUN", "VERB"})


def test_the_file_joins_entities_by_default(client, folder):
    joined = Client(handler_in("simple_ner.py"), folder).predict(TEXTS)
    assert joined == client.predict(TEXTS, aggregation_strategy="simple") != client.predict(TEXTS)
