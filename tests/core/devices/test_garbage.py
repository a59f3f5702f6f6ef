"""The garbage collector's threshold during a load."""

import gc

import pytest

from surehand.core.devices.garbage import collecting_seldom


@pytest.fixture(autouse=True)
def _usual_threshold():
    before = gc.get_threshold()
    gc.set_threshold(700, 11)
    yield
    gc.set_threshold(*before)


def test_the_threshold_comes_back_after_a_failed_load():
    with pytest.raises(ValueError, match="failed"), collecting_seldom():
        raise ValueError("failed" if gc.get_threshold()[0] > 700 else "it was not raised")
    assert gc.get_threshold()[:2] == (700, 11)


def test_the_threshold_comes_back_after_loads_that_overlap():
    first, second = collecting_seldom(), collecting_seldom()
    for load in (first, second):
        load.__enter__()
    for load in (first, second):
        load.__exit__(None, None, None)
    assert gc.get_threshold()[0] == 700


def test_a_handler_keeps_its_own_threshold():
    with collecting_seldom():
        gc.set_threshold(0)
    with collecting_seldom():
        assert gc.get_threshold()[0] == 0
    assert gc.get_threshold()[0] == 0
