import pytest
import transformers

from support.huggingface_models import (
    POSITIONS,
    TEXTS,
    close_to,
    example_handler,
    pipeline,
    refusal,
    text_model,
    tokenizer,
)
from surehand import QuestionAnswerer
from surehand.testing import Client, SetupError

BERT = "BertForQuestionAnswering"
SHORT = [{"question": "who sang?", "context": f"{text} and the unknown singer"} for text in TEXTS]
LONG = {"question": "why?", "context": " ".join(TEXTS * 5)}


@pytest.fixture(scope="module")
def folder():
    return text_model(BERT)


@pytest.fixture(scope="module")
def client(folder):
    return Client(QuestionAnswerer, folder)


def every_span(handler, question, context, longest):
    """By trying each pair of tokens on the model's own output, the best first."""
    tokens = handler.tokenizer(question, context, return_tensors="pt")
    output = handler.model(**tokens)
    inside = [index for index, side in enumerate(tokens.sequence_ids()) if side == 1]
    starts = output.start_logits[0, [0, *inside]].softmax(0).tolist()
    ends = output.end_logits[0, [0, *inside]].softmax(0).tolist()
    places = [None, *map(tokens.token_to_chars, inside)]
    spans = [
        {"score": starts[first] * ends[last], "start": places[first][0], "end": places[last][1]}
        for first in range(1, len(places))
        for last in range(first, min(first + longest, len(places)))
    ]
    spans = [{**span, "answer": context[span["start"] : span["end"]]} for span in spans]
    return sorted(spans, key=lambda span: -span["score"]), starts[0] * ends[0]


@pytest.mark.parametrize("longest", [1, 3, 15])
def test_the_answer_is_the_models_likeliest_span(client, longest):
    expected = [every_span(client.handler, **item, longest=longest)[0][0] for item in SHORT]
    assert client.predict(SHORT, align_to_words=False, max_answer_len=longest) == close_to(expected)


def test_no_answer_is_offered_with_the_score_of_the_first_token(client):
    item = {"question": "who?", "context": "ada sang"}
    spans, score = every_span(client.handler, **item, longest=15)
    spans.append({"score": score, "start": 0, "end": 0, "answer": ""})
    expected = sorted(spans, key=lambda span: -span["score"])
    assert client.predict([item], top_k=9, handle_impossible_answer=True) == close_to([expected])


def test_pieces_of_a_word_make_one_answer(client):
    item = {"question": "who?", "context": "Bob"}
    total = sum(span["score"] for span in every_span(client.handler, **item, longest=15)[0])
    expected = {"score": total, "start": 0, "end": 3, "answer": "Bob"}
    assert client.predict([item], top_k=3) == close_to([[expected]])


def test_neighbours_change_no_answer(client):
    items = [*SHORT, LONG]
    expected = [client.predict([item], top_k=3)[0] for item in items]
    assert client.predict(items, top_k=3) == close_to(expected)


def test_the_last_window_of_a_long_context_is_read(client):
    item = {"question": "who?", "context": "a " * 150 + "london"}
    answers = client.predict([item], top_k=100, max_answer_len=1)[0]
    assert {each["answer"]: each["start"] for each in answers}["london"] == 300


def test_a_context_of_no_tokens_has_no_answer(client):
    assert client.predict([{"question": "who?", "context": "\x00"}])[0]["answer"] == ""


@pytest.mark.skipif(
    not hasattr(transformers, "QuestionAnsweringPipeline"), reason="needs transformers 4"
)
@pytest.mark.parametrize(
    "parameters",
    [{}, {"top_k": 3}, {"doc_stride": 5}, {"handle_impossible_answer": True, "max_answer_len": 2}],
)
def test_answers_equal_the_pipelines(client, folder, parameters):
    items = [*SHORT, LONG]
    expected = [pipeline("question-answering", folder)(**item, **parameters) for item in items]
    assert client.predict(items, **parameters) == close_to(expected)


def test_a_model_that_pads_on_the_left_gets_the_context_first():
    folder = text_model(BERT, tokenizer(padding_side="left"))
    client = Client(QuestionAnswerer, folder)
    tokens = client.handler.preprocess({"question": "who", "context": "ada"}).windows[0].tokens
    assert client.handler.tokenizer.decode(tokens["input_ids"]) == "[CLS] ada [SEP] who [SEP]"
    assert client.predict([{"question": "who sang?", "context": "ada"}])[0]["answer"] == "ada"


def test_a_slow_tokenizer_is_refused_at_load():
    with pytest.raises(SetupError, match="fast tokenizer"):
        Client(QuestionAnswerer, text_model(BERT, transformers.ByT5Tokenizer()))


@pytest.mark.parametrize(
    ("changes", "parameters", "message"),
    [
        ({"question": " "}, {}, "question is empty"),
        ({"context": ""}, {}, "context is empty"),
        ({"context": None}, {}, "expected text"),
        ({"question": "\ud800"}, {}, "surrogate"),
        ({"context": "\ud800"}, {}, "surrogate"),
        ({"question": "why " * 21}, {}, "question has more than 20 tokens"),
        ({"context": "a " * 5_000}, {}, "context has more than"),
        ({}, {"doc_stride": POSITIONS}, "doc_stride"),
        ({}, {"top_k": 101}, "top_k"),
        ({}, {"max_answer_len": 0}, "max_answer_len"),
    ],
)
def test_bad_requests_are_refused(client, changes, parameters, message):
    assert message in refusal(client, LONG | changes, **parameters)


def test_the_example_handler_declines_a_weak_answer(client, folder):
    cautious = Client(example_handler("question_answerer"), folder)
    assert cautious.predict(SHORT) == close_to(client.predict(SHORT))
    assert cautious.predict(SHORT[:1], min_score=9)[0]["answer"] == ""
    assert cautious.predict(SHORT[:1], min_score=9, top_k=2) == [[]]
