"""What surehand's own safety must not take away from a classic handler."""

import pytest

from classic.answers import assert_same
from classic.calls import as_json
from classic.stores import HANDLERS, ONE_WORKER, archive, on_both

pytestmark = pytest.mark.slow

JSON = {"content-type": "application/json"}


@pytest.fixture(scope="module")
def servers(tmp_path_factory):
    folder = tmp_path_factory.mktemp("habits")
    archive(folder / "model-store", "habits", HANDLERS / "habits.py", config=ONE_WORKER, torch=True)
    with on_both(folder, "load_models=all\n", last="habits") as both:
        yield both


@pytest.mark.parametrize("habit", ["gradients", "pool", "alarm"])
def test_a_habit_gives_the_same_answer(servers, habit):
    assert assert_same(servers, as_json("/predictions/habits", {"habit": habit})) == 200


def test_a_label_from_a_request_cannot_break_or_swell_the_metrics(servers):
    for label in ("\ud800", "x" * 100_000):
        call = as_json("/predictions/habits", {"habit": "label", "label": label})
        assert servers.surehand.post(call.path, content=call.body, headers=JSON).text == "counted"
    metrics = servers.surehand.get("/metrics")
    assert metrics.status_code == 200
    assert 'By="?"' in metrics.text
    assert f'By="{"x" * 256}"' in metrics.text
