import math
import random
import statistics

import pytest
from hypothesis import given
from hypothesis import strategies as st

from surehand.core.engine import cusum
from surehand.core.engine.cusum import Cusum
from surehand.core.engine.reservoir import REMEMBERED_ITEMS


def items_until_alarm(test, miss_rate, draw, limit=math.inf):
    count = 0
    while not test.has_alarm and count < limit:
        test.add(draw() < miss_rate)
        count += 1
    return count


@pytest.mark.parametrize("wanted", [0.9, 0.995])
def test_traffic_at_exactly_the_wanted_agreement_raises_no_alarm(wanted):
    draw = random.Random(0).random
    assert items_until_alarm(Cusum(wanted), 1 - wanted, draw, limit=300_000) == 300_000


def test_good_traffic_is_rarely_suspicious():
    test, draw, count = Cusum(0.995), random.Random(0).random, 0
    for _ in range(100_000):
        test.add(draw() < 0.005)
        count += test.is_suspicious
    assert 0 < count < 5000


def test_false_alarms_are_as_rare_as_stated(monkeypatch):
    monkeypatch.setattr(cusum, "ITEMS_PER_FALSE_ALARM", 50)  # A million would take too long.
    draw = random.Random(0).random
    assert statistics.mean(items_until_alarm(Cusum(0.8), 0.2, draw) for _ in range(100)) > 50


@pytest.mark.parametrize(("agreement", "delay"), [(0.98, 1100), (0.95, 310), (0.8, 65), (0, 13)])
def test_the_documented_delays_hold_after_a_long_run_of_good_items(agreement, delay):
    draw, delays = random.Random(0).random, []
    for _ in range(50):
        test = Cusum(0.995)
        items_until_alarm(test, 0, draw, limit=2000)
        delays.append(items_until_alarm(test, 1 - agreement, draw))
    assert statistics.mean(delays) == pytest.approx(delay, rel=0.15)


@given(st.floats(0.02, 1), st.lists(st.booleans()))
def test_an_alarm_needs_13_misses_and_an_agreement_below_the_wanted_one(wanted, misses):
    test = Cusum(wanted)
    for is_miss in [*misses, *[True] * 20]:
        test.add(is_miss)
        if test.has_alarm:
            assert test.misses >= 13
            assert 1 - test.misses / test.items < wanted


def test_one_input_that_counts_again_once_it_is_forgotten_raises_no_alarm():
    test = Cusum(1)
    for count in range(15 * REMEMBERED_ITEMS):
        test.add(count % REMEMBERED_ITEMS == 0)
        assert not test.has_alarm
