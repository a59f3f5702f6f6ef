import math
from dataclasses import replace

import pytest

from surehand.core.model_config import ModelConfig
from surehand.core.settings import Settings
from surehand.evaluation.agreement import Agreement
from surehand.tune import search
from surehand.tune.pools import Capabilities
from surehand.tune.run import _tuned_config
from surehand.tune.search import Goal, Search
from surehand.tune.trials import Candidate


class ScriptedTrials:
    """`script` gives a candidate's speed, and its misses in the search and among the held-out."""

    deadline, seconds_to_measure, held_out = math.inf, 0, 1000
    unsupported = {
        ("onnx", "int8"): None,
        ("eager", "bfloat16"): "lacking",
        ("onnx", "float32"): None,
    }
    capabilities = Capabilities(Settings(), "cpu", False, True, True, unsupported, 1)

    def __init__(self, script):
        self._script = script
        self.reference = Candidate({"runtime": "eager", "precision": "float32"}, 10, 1, [0.1])
        self.candidates = [self.reference]

    def measure(self, group, deadline):
        self.candidates += group
        for each in group:
            each.speed, misses, _ = self._script(**each.settings)
            each.in_search, each.chunk_seconds = Agreement(misses, 200), 1
            each.latencies = [each.settings.get("workers", 1) / each.speed]

    def validate(self, candidate):
        candidate.held_out = Agreement(self._script(**candidate.settings)[2], self.held_out)

    def seconds_to_validate(self, candidate):
        return 0


@pytest.fixture(autouse=True)
def _two_cores(monkeypatch):
    monkeypatch.setattr(search, "usable_cores", lambda: 2)


def kept(script, latency=None, **fixed):
    return Search(ScriptedTrials(script), Goal(0.995, latency, fixed), fixed).run().settings


@pytest.mark.parametrize(
    ("plain", "with_close_calls", "expected"),
    [
        ((30, 0, 0), (29, 0, 0), ("int8", None)),
        ((30, 0, 9), (20, 0, 0), ("int8", 1)),  # Only the held-out items show it.
        ((30, 0, 4), (28, 0, 0), ("int8", 1)),  # Too near to tell, and certainty is cheap.
        ((30, 0, 4), (20, 0, 0), ("int8", None)),
        ((30, 0, 9), (28, 0, 9), ("float32", None)),
    ],
)
def test_the_fastest_that_agrees_on_held_out_items_is_kept(plain, with_close_calls, expected):
    def script(precision, close_calls=None, **_):
        return (12, 0, 0) if precision == "float32" else with_close_calls if close_calls else plain

    settings = kept(script)
    assert (settings["runtime"], settings["precision"], settings["close_calls"]) == (
        "onnx",
        *expected,
    )


@pytest.mark.parametrize(("speed", "expected"), [(24, 1), (20, None)])
def test_a_sample_too_small_to_tell_gets_close_calls_unless_they_cost_too_much(
    speed, expected, monkeypatch
):
    monkeypatch.setattr(ScriptedTrials, "held_out", 270)

    def script(precision, close_calls=None, **_):
        return 12 if precision == "float32" else speed if close_calls else 30, 0, 0

    assert kept(script)["close_calls"] == expected


def test_more_workers_must_respect_the_latency_bound_and_a_fixed_setting():
    def script(workers=1, **_):
        return 30 if workers == 2 else 20, 0, 0

    assert kept(script)["workers"] == 2
    assert "workers" not in kept(script, latency=0.06)
    assert "workers" not in kept(script, threads=2)
    assert kept(script, precision="float32")["precision"] == "float32"


def test_more_workers_must_make_up_for_what_a_lone_item_loses():
    assert "workers" not in kept(lambda workers=1, **_: (24 if workers == 2 else 20, 0, 0))


def test_of_two_that_are_alike_in_bulk_the_one_that_is_quicker_alone_is_kept():
    class Uneven(ScriptedTrials):
        def measure(self, group, deadline):
            super().measure(group, deadline)
            for each in group:
                each.latencies = [0.02 if each.settings["precision"] == "int8" else 0.04]

    def script(precision, **_):
        return (30 if precision == "int8" else 33), 0, 0

    assert Search(Uneven(script), Goal(0.995), {}).run().settings["precision"] == "int8"


@pytest.mark.parametrize(("deadline", "written"), [(math.inf, "eager"), (0, None)])
@pytest.mark.parametrize("generates", [True, False])
def test_a_model_keeps_its_own_choice_of_runtime_if_time_runs_out(deadline, written, generates):
    trials = ScriptedTrials(lambda **_: (5, 0, 0))
    trials.deadline = deadline
    trials.capabilities = replace(trials.capabilities, gives_tokens=generates)
    trials.reference.settings["close_calls"] = None
    found = Search(trials, Goal(0.995, None, {}), {})
    config = _tuned_config(ModelConfig(), found.run(), found, Goal(0.995, None, {}))
    assert config.chosen.get("runtime") == written


def test_time_kept_for_sizes_goes_first_to_onnx_if_torch_would_be_kept(monkeypatch):
    def script(runtime, precision, **_):
        return (30, 0, 50) if precision == "int8" else (12 if runtime == "onnx" else 10, 0, 0)

    trials, goal = ScriptedTrials(script), Goal(0.995, None, {"close_calls"})
    monkeypatch.setattr(search.time, "monotonic", lambda: 0)
    trials.deadline, trials.seconds_to_measure = 30, 10
    found = Search(trials, goal, {"close_calls": None})
    assert found.run().settings["runtime"] == "onnx"
    assert "onnx float32" not in found.skipped


def test_onnx_that_ran_out_of_time_leaves_the_runtime_open():
    trials = ScriptedTrials(lambda **_: (5, 0, 0))
    trials.candidates.append(Candidate({"runtime": "onnx", "precision": "float32"}, problem="late"))
    assert Search(trials, Goal(0.995), {}).skipped_default()
