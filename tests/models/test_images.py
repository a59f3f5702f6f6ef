from contextlib import suppress

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from support.pictures import ENCODINGS, GREY, saved
from surehand import InvalidInput
from surehand.models.images import read_image


@pytest.mark.parametrize("name", ENCODINGS)
def test_every_encoding_gives_the_visible_picture(name):
    np.testing.assert_array_equal(read_image(ENCODINGS[name], "L"), GREY)
    np.testing.assert_array_equal(read_image(ENCODINGS[name]), np.dstack([GREY] * 3))


def test_one_bit_is_black_or_white():
    np.testing.assert_array_equal(read_image(saved(GREY > 99), "L"), (GREY > 99) * 255)
    assert read_image(saved(GREY > 99, transparency=0), "L").getextrema() == (255, 255)


def test_a_lab_image_can_be_read_as_grey():
    np.testing.assert_allclose(read_image(saved(GREY, "TIFF", "LAB"), "L"), GREY, atol=2)


def test_a_model_that_takes_alpha_gets_it():
    alpha = np.asarray(read_image(ENCODINGS["16-bit key"], "RGBA"))[..., 3]
    np.testing.assert_array_equal(alpha, (GREY < 255) * 255)


@pytest.mark.parametrize("value", [np.nan, np.inf, -1000, 1e9])
def test_values_that_are_no_brightness_are_refused(value):
    with pytest.raises(InvalidInput, match="black and white are unknown"):
        read_image(saved(np.array([[value, 200]], np.float32), "TIFF"))


@pytest.mark.filterwarnings("ignore")
@settings(max_examples=200, derandomize=True, deadline=None)
@given(st.sampled_from(list(ENCODINGS)), st.integers(0, 200), st.binary(min_size=1, max_size=2))
def test_a_damaged_image_is_read_or_refused(name, at, junk):
    content = ENCODINGS[name]
    with suppress(InvalidInput):
        assert read_image(content[:at] + junk + content[at + len(junk) :]).mode == "RGB"
