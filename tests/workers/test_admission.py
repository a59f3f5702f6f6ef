import pytest

from surehand.core.errors import QueueFull
from surehand.core.settings import Settings
from surehand.workers.admission import AdmissionController, ServiceTimeEstimator


def controller_with(*requests):
    """A second's work is ten items, and the timeout is 100 seconds."""
    controller = AdmissionController(Settings(timeout=100))
    controller.seconds_per_item = 0.1
    for count in requests:
        controller.add_items(count, count)
    return controller


@pytest.mark.parametrize(
    ("waiting", "count"),
    [([], 5000), ([1] * 5, 5000), ([5000], 32), ([1] * 499, 1), ([300], 300)],
    ids=["alone", "nearly-alone", "small-passes-large", "in-time", "large-in-time"],
)
def test_admitted(waiting, count):
    assert controller_with(*waiting).check_items(count) is None


@pytest.mark.parametrize(("waiting", "count"), [([1] * 500, 1), ([5000], 33), ([300], 500)])
def test_what_could_not_finish_in_time_is_refused(waiting, count):
    with pytest.raises(QueueFull, match=r"within timeout \(100 s\)"):
        controller_with(*waiting).check_items(count)


def estimate_after(*steps):
    estimator = ServiceTimeEstimator(chunk_items=32)
    for step in steps:
        estimator.record_step(*step)
    return estimator.seconds_per_item


def test_lone_requests_say_little_of_a_full_chunk():
    assert estimate_after((1, 1, False), (1, 8, False)) == 1 / 32


def test_time_that_grows_with_the_chunk_is_seen_before_chunks_are_full():
    assert estimate_after((0.1, 1, False), (1, 10, False)) == pytest.approx(0.09)


def test_steps_that_answer_nothing_count_and_a_slow_spell_is_forgotten():
    slow = [(4, 0, True), (4, 2, True)]
    assert estimate_after(*slow) == 4
    assert estimate_after(*slow, *[(0.032, 1, False)] * 20) == pytest.approx(0.001, rel=0.01)
