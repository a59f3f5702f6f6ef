import numpy as np
import pytest
from scipy.special import softmax

from support.simple_models import (
    BAD_TEXTS,
    assert_refused,
    classifier,
    handler_in,
    predict_alone,
    sentences,
)
from surehand import SimpleClassifier, SimpleMultiLabel
from surehand.testing import Client, SetupError

TEXTS = [*sentences(1, 3, 5, 9, 14, 20, 29, 80), "/etc/hostname", "https://example.com/a.txt"]
PAIRS = [list(pair) for pair in zip(TEXTS, sentences(*[4, 40] * 5, seed=1))]
LONG_TEXTS = sentences(3, 29, 30, 31, *range(35, 140, 4))


def close_to(expected):
    return pytest.approx(np.asarray(expected), abs=1e-4)


def column(answers, key):
    return [answer[key] for answer in answers]


def multi_label(architecture="bert", **args):
    return classifier(architecture, 4, "MultiLabelClassificationModel", **args)


def assert_same_as_library(wrapper, folder, items):
    labels, logits = predict_alone(wrapper, items)
    client = Client(SimpleClassifier, folder)
    # Together they are padded to the full length, as in the library. Alone they are not.
    for answers in (client.predict(items), [client.predict([item])[0] for item in items]):
        assert column(answers, "label") == list(map(str, labels))
        assert column(answers, "score") == close_to(softmax(logits, -1).max(-1))
    assert np.ptp(column(answers, "score")) > 0.01


@pytest.fixture(scope="module")
def folder():
    return classifier(num_labels=3)[1]


@pytest.fixture(scope="module")
def client(folder):
    return Client(SimpleClassifier, folder)


@pytest.mark.parametrize("architecture", ["bert", "roberta", "distilbert", "mobilebert", "xlnet"])
def test_texts_and_pairs_get_the_library_s_answers(architecture):
    wrapper, folder = classifier(architecture, 3)
    assert_same_as_library(wrapper, folder, TEXTS)
    assert_same_as_library(wrapper, folder, PAIRS)


@pytest.mark.parametrize(
    "args",
    [
        {"labels_list": ["sport", "money"]},
        {"labels_list": [7, -1]},
        {"labels_list": ["sport", "money"], "labels_map": {"sport": 1, "money": 0}},
        {"use_multiprocessing_for_evaluation": False},
    ],
)
def test_saved_args_count_as_they_do_in_the_library(args):
    assert_same_as_library(*classifier(**args), PAIRS)


def test_a_quantised_model_answers_as_it_does_alone(folder):
    wrapper = Client(SimpleClassifier, folder, options={"args": {"dynamic_quantize": True}})
    _, logits = predict_alone(wrapper.handler.model, TEXTS)
    assert column(wrapper.predict(TEXTS), "score") == close_to(softmax(logits, -1).max(-1))


def test_texts_and_pairs_share_a_chunk(client):
    items = [TEXTS[2], PAIRS[1], TEXTS[0], PAIRS[0]]
    alone = [client.predict([item])[0] for item in items]
    assert column(client.predict(items), "score") == close_to(column(alone, "score"))


@pytest.mark.parametrize("sliding_window", [False, True])
def test_a_regression_s_value_is_its_score(sliding_window):
    wrapper, folder = classifier(num_labels=1, regression=True, sliding_window=sliding_window)
    values, _ = predict_alone(wrapper, LONG_TEXTS)
    client = Client(SimpleClassifier, folder)
    assert column(client.predict(LONG_TEXTS), "score") == close_to(values)
    assert client.predict(LONG_TEXTS[:1]) == [{"label": "0", "score": close_to(values[0])}]


@pytest.mark.parametrize("architecture", ["bert", "roberta", "xlnet"])
def test_windows_vote_as_they_do_in_the_library(architecture):
    wrapper, folder = classifier(architecture, 3, sliding_window=True, tie_value=2)
    labels, windows = predict_alone(wrapper, LONG_TEXTS)
    answers = Client(SimpleClassifier, folder).predict(LONG_TEXTS)
    assert column(answers, "label") == list(map(str, labels))
    means = [softmax(logits, -1).mean(0) for logits in windows]
    assert column(answers, "score") == close_to([mean[i] for mean, i in zip(means, labels)])
    assert any(mean.argmax() != label for mean, label in zip(means, labels))


def test_a_sliding_window_refuses_pairs_and_endless_text(folder):
    options = {"args": {"sliding_window": True, "stride": 10}, "max_windows": 3}
    client = Client(SimpleClassifier, folder, options=options)
    assert client.predict(sentences(30))
    assert_refused(client, sentences(31)[0], "longer than 30 tokens")
    assert_refused(client, "x" * 5_000_000, "longer than 30 tokens")
    assert_refused(client, PAIRS[0], "not a pair")
    for item, reason in BAD_TEXTS:
        assert_refused(client, item, reason)


def test_top_k_ranks_the_labels(client):
    (best,), (two,), (every,) = (client.predict(TEXTS[:1], top_k=k) for k in (0, 2, None))
    assert [best, two] == [every[0], every[:2]]
    assert sorted(column(every, "label")) == ["0", "1", "2"]
    assert column(every, "score") == sorted(column(every, "score"), reverse=True)
    assert_refused(client, TEXTS[0], "top_k", top_k=-1)


def test_the_labels_option_names_the_outputs(client, folder):
    names = ["sport", "money", "weather"]
    named = Client(SimpleClassifier, folder, options={"labels": names}).predict(TEXTS)
    assert column(named, "label") == [names[int(i)] for i in column(client.predict(TEXTS), "label")]


def test_text_past_the_window_is_cut(client):
    (text,) = sentences(30)
    assert client.predict([text + " rain" * 1_000_000]) == client.predict([text])


@pytest.mark.parametrize(
    ("item", "reason"),
    [
        *BAD_TEXTS,
        (["one"], "expected"),
        (["ada", ""], "empty"),
        ({}, "which field"),
        ({"title": "ada", "lead": "rain"}, '"title", "lead".*text_fields'),
        ({"text": "ada", "main": "rain"}, "which field"),
        ({"main": 3}, '"main" must be text'),
    ],
)
def test_a_bad_item_is_refused(client, item, reason):
    assert_refused(client, item, reason)


@pytest.mark.parametrize(
    ("record", "item"),
    [
        ({"main": "ada wrote", "categories": "rain"}, "ada wrote"),
        ({"id": 4, "text": "ada wrote"}, "ada wrote"),
        ({"headline": "ada wrote"}, "ada wrote"),
        ({"text_pair": "rain", "text": "ada"}, ["ada", "rain"]),
        ({"text_a": "ada", "text_b": "rain", "labels": 1}, ["ada", "rain"]),
    ],
)
def test_a_record_s_usual_fields_are_its_text(client, record, item):
    assert client.predict([record]) == client.predict([item])


def test_options_name_a_record_s_fields(folder):
    options = {"text_fields": ["title", "main"], "text_pair_fields": ["categories"]}
    client = Client(SimpleClassifier, folder, options=options)
    record = {"main": "her notes", "categories": "rain", "title": "ada wrote"}
    assert client.predict([record]) == client.predict([["ada wrote her notes", "rain"]])
    assert_refused(client, {"main": "rain"}, '"title" is missing')


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"labels": ["one"]}, "has 1 names, and the model has 3"),
        ({"text_fields": []}, "one or more"),
        ({"text_pair_fields": ["main"]}, "needs text_fields"),
        ({"args": {"max_seq_len": 9}}, 'Did you mean "max_seq_length"'),
        ({"model_type": "bort"}, 'no model type "bort"'),
        ({"model_type": "layoutlm"}, "more than text"),
    ],
)
def test_a_bad_option_stops_the_load(folder, options, reason):
    with pytest.raises(SetupError, match=reason):
        Client(SimpleClassifier, folder, options=options)


@pytest.mark.parametrize(
    ("architecture", "threshold"),
    [("bert", 0.5), ("roberta", [0.1, 0.9, 0.5, 0.7]), ("electra", 0.3)],
)
def test_multi_label_gives_the_labels_that_the_library_does(architecture, threshold):
    wrapper, folder = multi_label(architecture, threshold=threshold)
    flags, scores = predict_alone(wrapper, TEXTS)
    answers = Client(SimpleMultiLabel, folder).predict(TEXTS)
    assert 0 < np.mean(flags) < 1
    for answer, flag, score in zip(answers, flags, scores, strict=True):
        applying = [index for index in np.argsort(-score) if flag[index]]
        assert column(answer, "label") == list(map(str, applying))
        assert column(answer, "score") == close_to(score[applying])


def test_multi_label_takes_each_label_s_best_window():
    wrapper, folder = multi_label(sliding_window=True)
    _, windows = predict_alone(wrapper, LONG_TEXTS[:8])
    client = Client(SimpleMultiLabel, folder)
    for answer, scores in zip(client.predict(LONG_TEXTS[:8], threshold=0), windows, strict=True):
        assert column(answer, "score") == close_to(sorted(scores.max(0), reverse=True))
    assert_refused(client, "rain", "threshold", threshold=2)
    assert_refused(client, "rain", "top_k", top_k=0)


def test_the_classifier_file_marks_unsure_answers(client, folder):
    cautious = Client(handler_in("simple_classifier.py"), folder)
    (answer,) = client.predict(TEXTS[:1])
    assert cautious.predict(TEXTS[:1], min_score=0) == [answer]
    assert cautious.predict(TEXTS[:1], min_score=1.1) == [{**answer, "label": "unsure"}]


def test_the_multi_label_file_never_answers_with_nothing():
    _, folder = multi_label()
    plain, tags = (
        Client(SimpleMultiLabel, folder),
        Client(handler_in("simple_multi_label.py"), folder),
    )
    assert plain.predict(TEXTS[:1], threshold=1) == [[]]
    assert tags.predict(TEXTS[:1], threshold=1) == plain.predict(TEXTS[:1], threshold=0, top_k=1)
