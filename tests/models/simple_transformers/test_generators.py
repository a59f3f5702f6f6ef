import pytest

from support.simple_models import (
    BAD_TEXTS,
    assert_refused,
    handler_in,
    open_wrapper,
    predict_alone,
    pretrained,
    save,
    sentences,
    trained,
)
from surehand import SimpleSeq2Seq, SimpleT5
from surehand.core.engine.stepper import stepper_of
from surehand.testing import Client

TEXTS = [*sentences(1, 4, 9, 90), "/etc/hostname"]


def t5():
    return SimpleT5, *trained("T5Model", "t5", pretrained("t5", "ForSeq2SeqLM"), max_length=8)


def bart():
    start = pretrained("bart", "ForSeq2SeqLM")
    return SimpleSeq2Seq, *trained("Seq2SeqModel", "bart", start, max_length=8)


def two_encoders():
    from simpletransformers.seq2seq import Seq2SeqModel

    start = str(pretrained("bert", initializer_range=1.0))
    args = {"max_length": 8, "max_seq_length": 32, "manual_seed": 1}
    folder = save(Seq2SeqModel("bert", start, start, args=args, use_cuda=False))
    return SimpleSeq2Seq, open_wrapper("Seq2SeqModel", "bert", folder), folder


@pytest.fixture(scope="module", params=[t5, bart, two_encoders])
def model(request):
    handler, wrapper, folder = request.param()
    return Client(handler, folder), wrapper


def texts_of(answers):
    return [
        texts_of(each) if isinstance(each, list) else each["generated_text"] for each in answers
    ]


def test_greedy_text_is_the_library_s(model):
    client, wrapper = model
    expected = predict_alone(wrapper, TEXTS)
    assert texts_of(client.predict(TEXTS)) == expected
    assert texts_of([client.predict([text])[0] for text in TEXTS]) == expected
    assert len(set(expected)) > 1


def test_a_single_network_streams_the_library_s_text(model):
    client, wrapper = model
    for text, expected in zip(TEXTS, predict_alone(wrapper, TEXTS)):
        pieces = list(client.stream(text))
        if wrapper.args.model_type in ("t5", "bart"):
            assert stepper_of(client.handler).takes({})
            assert "".join(pieces) == expected
        else:
            assert pieces == [{"generated_text": expected}]


def test_parameters_are_the_library_s_args_for_one_request(model, monkeypatch):
    client, wrapper = model
    before = client.predict(TEXTS)
    parameters = {"num_beams": 3, "num_return_sequences": 2, "repetition_penalty": 1.5}
    for name, value in parameters.items():
        monkeypatch.setattr(wrapper.args, name, value)
    assert texts_of(client.predict(TEXTS, **parameters)) == predict_alone(wrapper, TEXTS)
    assert client.predict(TEXTS) == before


@pytest.mark.parametrize("beams", [1, 2])
def test_a_seed_repeats_and_the_text_ends_before_stop(model, beams):
    client, _ = model
    asked = {"do_sample": True, "top_k": 0, "num_beams": beams, "seed": 7}
    texts = texts_of(client.predict(TEXTS[:2], **asked))
    assert texts_of(client.predict(TEXTS[1::-1], **asked)) == texts[::-1]
    whole = max(texts, key=len)
    text, stop = TEXTS[texts.index(whole)], whole[-1]
    assert texts_of(client.predict([text], stop=stop, **asked)) == [whole.partition(stop)[0]]


def test_max_new_tokens_counts_only_new_tokens(model, monkeypatch):
    client, _ = model
    network, widths = client.handler.model.model, []

    def generate(real=network.generate, **arguments):
        output = real(**arguments)
        widths.append(output.shape[1] - 1)
        return output

    monkeypatch.setattr(network, "generate", generate)
    client.predict(TEXTS, max_new_tokens=3)
    assert max(widths) == 3


def test_bad_items_and_parameters_are_refused(model):
    client, _ = model
    for item, reason in BAD_TEXTS:
        assert_refused(client, item, reason)
    for name, value in [("max_new_tokens", 0), ("num_beams", 1000), ("num_return_sequences", 2)]:
        assert_refused(client, "rain", name, **{name: value})
    assert_refused(client, "rain", "no use for temperature", temperature=0.5)


def test_the_t5_file_adds_its_prefix():
    *_, folder = t5()
    prefixed = Client(SimpleT5, folder).predict([f"summarize: {TEXTS[1]}"], max_new_tokens=60)
    assert Client(handler_in("simple_t5.py"), folder).predict(TEXTS[1:2]) == prefixed


def test_the_seq2seq_file_gives_three_wordings():
    *_, folder = bart()
    client = Client(SimpleSeq2Seq, folder)
    beams = client.predict(TEXTS[:2], num_beams=4, num_return_sequences=3)
    assert Client(handler_in("simple_seq2seq.py"), folder).predict(TEXTS[:2]) == texts_of(beams)
    assert_refused(client, "rain", "the model holds 64", max_new_tokens=64)


def test_a_subclass_may_put_another_object_in_the_network_s_place():
    class Proxy:
        def __init__(self, network):
            self.to, self.config = network.to, network.config
            self.generate = lambda **arguments: network.generate(**arguments)

    class Replaced(SimpleSeq2Seq):
        def load(self, model_dir, device):
            wrapper = super().load(model_dir, device)
            wrapper.model = Proxy(wrapper.model)
            return wrapper

    _, wrapper, folder = bart()
    assert texts_of(Client(Replaced, folder).predict(TEXTS)) == predict_alone(wrapper, TEXTS)
