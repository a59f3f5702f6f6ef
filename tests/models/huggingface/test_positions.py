"""The most tokens that a network can read, whatever its tokenizer or its library has saved."""

import pytest
import torch
import transformers

from support import simple_models
from support.huggingface_models import POSITIONS, save, text_sizes, tokenizer
from surehand import SimpleClassifier, TextToText
from surehand.models.huggingface.positions import token_limit, within_positions
from surehand.testing import Client

FAMILIES = {
    **{family: {} for family in ("bert", "roberta", "mpnet", "gpt2", "xlm", "canine")},
    "luke": {"entity_vocab_size": 9},
    "ctrl": {"dff": 16},
    "gptj": {"rotary_dim": 4},
    "mpt": {"max_seq_len": POSITIONS, "max_position_embeddings": None},
}


@pytest.mark.parametrize("family", FAMILIES)
def test_the_limit_is_the_longest_input_that_runs(family):
    config = transformers.AutoConfig.for_model(family, **text_sizes(**FAMILIES[family]))
    network = transformers.AutoModel.from_config(config)
    limit = token_limit(network, tokenizer(limit=10**30))
    assert within_positions(network, 10 * POSITIONS) == limit
    network(input_ids=torch.full((1, limit), 7))
    with pytest.raises((IndexError, RuntimeError)):
        network(input_ids=torch.full((1, limit + 1), 7))


def test_an_encoder_with_fewer_positions_than_its_decoder_sets_the_limit():
    encoder = transformers.RobertaConfig(**text_sizes())
    decoder = transformers.BertConfig(**text_sizes(max_position_embeddings=4 * POSITIONS))
    config = transformers.EncoderDecoderConfig.from_encoder_decoder_configs(encoder, decoder)
    config.decoder_start_token_id, config.pad_token_id = 2, 0
    folder = save(transformers.EncoderDecoderModel, config, tokenizer(limit=10**30))
    client = Client(TextToText, folder)
    assert client.handler.max_length == POSITIONS - 1
    assert "generated_text" in client.predict(["a film " * 99], max_new_tokens=2)[0]


@pytest.mark.parametrize("saved", [514, 9000])
def test_a_saved_length_past_the_positions_is_lowered(saved):
    folder = simple_models.pretrained("roberta", "ForSequenceClassification")
    text = simple_models.sentences(900)

    def answer(length):
        options = {"args": {"max_seq_length": length}}
        return Client(SimpleClassifier, folder, options=options).predict(text)

    assert answer(saved) == answer(512)
