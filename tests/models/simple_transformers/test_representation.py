import numpy as np
import pytest

from support.simple_models import (
    BAD_TEXTS,
    assert_refused,
    handler_in,
    open_wrapper,
    pretrained,
    sentences,
    trained,
)
from surehand import SimpleRepresentation
from surehand.testing import Client, SetupError

TEXTS = [*sentences(1, 6, 17, 90), "https://example.com/a.txt"]


@pytest.fixture(scope="module")
def folder():
    return trained("RepresentationModel", "bert", pretrained("bert", "ForMaskedLM"))[1]


@pytest.mark.parametrize("architecture", ["bert", "roberta", "gpt2"])
def test_a_vector_is_the_library_s_for_that_text_alone(architecture):
    wrapper, folder = trained("RepresentationModel", architecture, pretrained(architecture))
    client = Client(SimpleRepresentation, folder)
    assert client.predict(TEXTS) == client.predict(TEXTS, combine_strategy="mean")
    for strategy in ("mean", "concat", 0, -1, None):
        vectors = client.predict(TEXTS, combine_strategy=strategy)
        assert len(vectors) == len(TEXTS)
        for text, vector in zip(TEXTS, vectors):
            (expected,) = wrapper.encode_sentences([text], combine_strategy=strategy)
            np.testing.assert_allclose(vector, expected, atol=1e-4)


def test_bad_items_and_strategies_are_refused(folder):
    client = Client(SimpleRepresentation, folder)
    for item, reason in BAD_TEXTS:
        assert_refused(client, item, reason)
    assert_refused(client, "rain", "no token 3 in 3", combine_strategy=3)
    assert_refused(client, "rain", "combine_strategy", combine_strategy="max")


@pytest.mark.parametrize("architecture", ["roberta", "gpt2"])
def test_weights_that_the_library_would_leave_random_are_refused(architecture):
    folder = pretrained(architecture, "ForCausalLM")
    first, second = (open_wrapper("RepresentationModel", architecture, folder) for _ in range(2))
    assert not np.allclose(first.encode_sentences(TEXTS), second.encode_sentences(TEXTS))
    with pytest.raises(SetupError, match="would be random"):
        Client(SimpleRepresentation, folder)


def test_the_file_gives_unit_vectors(folder):
    means = np.array(Client(SimpleRepresentation, folder).predict(TEXTS))
    units = Client(handler_in("simple_representation.py"), folder).predict(TEXTS)
    np.testing.assert_allclose(units, means / np.linalg.norm(means, axis=1)[:, None], atol=1e-6)
