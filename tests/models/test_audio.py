import tracemalloc
from contextlib import suppress

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from support.sounds import LOSSLESS, LOSSY, encoded, tone, with_flac_length
from surehand import InvalidInput
from surehand.models.audio import read_audio

SOUNDS = LOSSLESS | LOSSY
NOISE = np.random.default_rng(0).uniform(-0.5, 0.5, 16_000)


def mp3_of_unknown_length():
    """Its first frames are large, so the decoder's guess from the file's size is far too short."""
    mp3 = encoded(np.r_[NOISE / 2, np.zeros(32_000)], kind="MP3")
    return mp3[mp3.index(mp3[:2], 30) :]


@pytest.mark.parametrize("name", SOUNDS)
def test_every_encoding_gives_one_channel_at_the_models_rate(name):
    samples = read_audio(SOUNDS[name], 16_000, max_seconds=1)
    assert (samples.dtype, samples.shape) == (np.float32, (16_000,))
    assert np.abs(samples - tone()).mean() < (1e-4 if name in LOSSLESS else 0.02)


def test_pitches_that_the_models_rate_cannot_hold_are_filtered_out():
    whistle = np.sin(2 * np.pi * 12_000 * np.arange(48_000) / 48_000)
    assert np.abs(read_audio(encoded(whistle, 48_000), 16_000, 1)).mean() < 0.001


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (bytes, "whole sound file"),
        (lambda: b"#EXTM3U\nhttp://127.0.0.1/a.mp3\n", "whole sound file"),
        (lambda: encoded(tone(), kind="HTK"), "whole sound file"),
        (lambda: encoded(NOISE, kind="FLAC")[:9000], "whole sound file"),
        (lambda: encoded(tone(seconds=0.05)), "lasts 0.05 s"),
        (lambda: encoded(tone(), 3000), "not 3,000"),
        (lambda: encoded(tone() * np.nan, subtype="FLOAT"), "NaN"),
        (lambda: encoded(tone() * 1e30, subtype="FLOAT"), "far outside"),
        (lambda: encoded(np.zeros((4000, 9)), kind="OGG"), "9 channels"),
        (lambda: encoded(NOISE, kind="MP3") * 2, "past the length"),
        (lambda: encoded(NOISE, kind="OGG") + encoded(NOISE, kind="OGG"), "past the length"),
        (lambda: with_flac_length(encoded(NOISE, kind="FLAC"), 2000), "past the length"),
        (mp3_of_unknown_length, "past the length"),
    ],
)
def test_a_sound_that_cannot_be_read_whole_is_refused(make, message):
    with pytest.raises(InvalidInput, match=message):
        read_audio(make(), 16_000, max_seconds=5)


@pytest.mark.parametrize("claimed", [0, 2**32 - 1])
def test_a_small_file_of_long_silence_is_not_decoded_past_the_limit(claimed):
    flac = encoded(np.zeros((2_000_000, 4), np.int16), kind="FLAC")
    tracemalloc.start()
    try:
        with pytest.raises(InvalidInput, match="more than 10 s"):
            read_audio(with_flac_length(flac, claimed), 16_000, max_seconds=10)
        assert tracemalloc.get_traced_memory()[1] < 5_000_000
    finally:
        tracemalloc.stop()


@pytest.mark.filterwarnings("error::pytest.PytestUnraisableExceptionWarning")
def test_a_header_that_points_before_the_file_logs_no_traceback():
    with pytest.raises(InvalidInput, match="whole sound file"):
        read_audio(SOUNDS["AIFF"].replace(b"SSND", b"SSNX"), 16_000, 2)


@settings(max_examples=200, derandomize=True, deadline=None)
@given(st.sampled_from(list(SOUNDS)), st.integers(0, 99), st.binary(min_size=1, max_size=4))
def test_a_damaged_sound_is_read_or_refused(name, at, junk):
    content = SOUNDS[name]
    with suppress(InvalidInput):
        samples = read_audio(content[:at] + junk + content[at + len(junk) :], 16_000, 2)
        assert 1600 <= len(samples) <= 32_000
        assert np.isfinite(samples).all()
