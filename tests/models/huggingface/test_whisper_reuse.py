"""A tiny random Whisper, which must write the same tokens with less work."""

import pytest
import torch
import transformers

from surehand.models.huggingface.whisper_reuse import reusing_encodings

FRAMES = 40
SOUNDS = torch.randn(2, 8, 3 * FRAMES, generator=torch.Generator().manual_seed(0))
SHORT = SOUNDS[:, :, :FRAMES]


@pytest.fixture
def network():
    ids = {"pad_token_id": 30, "bos_token_id": 30, "eos_token_id": 30, "decoder_start_token_id": 31}
    config = transformers.WhisperConfig(
        **dict.fromkeys(("encoder_layers", "decoder_layers"), 2),
        **dict.fromkeys(("encoder_attention_heads", "decoder_attention_heads"), 2),
        **dict.fromkeys(("d_model", "encoder_ffn_dim", "decoder_ffn_dim"), 16),
        **ids,
        vocab_size=58,
        num_mel_bins=8,
        max_source_positions=FRAMES // 2,
        begin_suppress_tokens=None,
        init_std=0.5,
    )
    torch.manual_seed(0)
    whisper = transformers.WhisperForConditionalGeneration(config).eval()
    whisper.generation_config = transformers.GenerationConfig(
        **ids,
        is_multilingual=True,
        lang_to_id={"<|en|>": 32, "<|fr|>": 33},
        task_to_id={"transcribe": 34},
        no_timestamps_token_id=36,
        alignment_heads=[[0, 1], [1, 0]],
        max_new_tokens=8,
        num_beams=3,
    )
    return whisper


def generate(network, features, **settings):
    torch.manual_seed(0)
    mask = torch.ones_like(features[:, 0], dtype=torch.long)
    output = network.generate(features, attention_mask=mask, **settings)
    if torch.is_tensor(output):
        return output.tolist()
    return output["sequences"].tolist(), output["token_timestamps"].tolist()


@pytest.mark.parametrize(
    ("features", "settings"),
    [
        (SHORT[:1], {}),
        (SHORT[:1], {"num_beams": 1, "language": "fr"}),
        (SHORT[:1], {"num_return_sequences": 2}),
        (SHORT[:1], {"temperature": 0.7}),
        (SHORT[:1], {"use_cache": False}),
        (SHORT[:1], {"return_timestamps": True, "return_token_timestamps": True}),
        (SHORT, {}),
        (SOUNDS[:1], {"return_timestamps": True}),
        (SOUNDS, {"return_timestamps": True}),
    ],
)
def test_the_tokens_are_the_librarys(network, features, settings):
    expected = generate(network, features, **settings)
    with reusing_encodings(network):
        assert generate(network, features, **settings) == expected


def test_a_sound_is_encoded_once_for_its_language_and_all_its_beams(network):
    expected = [generate(network, sound[None], force_unique_generate_call=True) for sound in SHORT]
    assert expected[0] != expected[1]
    rows = []
    for module in (
        network.model.encoder.conv1,
        network.model.decoder.layers[0].encoder_attn.k_proj,
    ):
        module.register_forward_pre_hook(lambda _, inputs: rows.append(len(inputs[0])))
    with reusing_encodings(network):
        for sound, tokens in zip(SHORT, expected):
            rows.clear()
            assert generate(network, sound[None], force_unique_generate_call=True) == tokens
            # The encoder runs, and then the keys are made for the language and for the text.
            assert rows == [1, 1, 1]
    assert not any("forward" in vars(module) for module in network.modules())
