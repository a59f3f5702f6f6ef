import itertools
import sys
import time

import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from support.engines import Recorder, engine_for, run
from surehand import Handler, InvalidInput
from surehand.core.engine.scheduler import Job
from surehand.core.telemetry import RequestStats


@given(st.lists(st.lists(st.integers(-2, 20), max_size=20), max_size=16), st.integers(1, 32))
def test_only_requests_with_a_bad_item_fail(requests, size):
    results = run(engine_for(Recorder, max_batch_size=size), *requests)
    for items, result in zip(requests, results, strict=True):
        if any(item < 0 for item in items):
            assert (result.status, result.code) == (500, "model_failed")
        else:
            assert result == [item * 2 for item in items]


def test_halving_finds_one_request_in_sixteen_with_few_calls(caplog):
    engine = engine_for(Recorder)
    results = run(engine, *([n] for n in range(1, 16)), [-7])
    assert str(results[-1]) == "instances[0]: Recorder.predict raised ValueError: negative"
    assert len(engine.handler.chunks) == 1 + 2 * 4
    assert caplog.text.count("Traceback") == 1


def test_the_rest_of_a_failed_request_is_dropped():
    engine = engine_for(Recorder, max_batch_size=2)
    run(engine, [-9, *[1] * 100])
    assert len(engine.handler.chunks) == 1


def test_a_bad_item_is_refused_before_the_model_runs():
    class Texts(Recorder):
        def preprocess(self, text: str):
            return len(text)

    engine = engine_for(Texts, max_batch_size=1)
    (error,) = run(engine, ["a", "b", "c", None])
    assert (error.status, str(error)) == (400, "instances[3]: expected text, got null")
    assert engine.handler.chunks == []


class Own(InvalidInput):
    def __init__(self, *, why):
        super().__init__(why)


@pytest.mark.parametrize("hook", ["preprocess", "cost", "predict", "postprocess"])
@pytest.mark.parametrize(
    ("trouble", "status"), [(Own(why="no"), 400), (KeyError("no"), 500), (SystemExit(3), 500)]
)
def test_any_hook_may_raise_anything_and_harm_only_its_request(hook, trouble, status):
    def troubled(self, value):
        if value == 13 or (isinstance(value, list) and 13 in value):
            raise trouble
        return value

    cls = type("Troubled", (Handler,), {"predict": lambda self, items: items, hook: troubled})
    first, error, last = run(engine_for(cls), [1, 2], [3, 13], [4])
    assert (first, error.status, last) == ([1, 2], status, [4])


def test_other_requests_survive_a_model_that_changes_its_items_and_then_fails():
    class Destructive(Handler):
        def predict(self, records: list[dict]):
            words = [record["words"].pop() for record in records]
            return [word.upper() for word in words]

    good, error = run(engine_for(Destructive), [{"words": ["a", "b"]}], [{"words": [0]}])
    assert (good, error.status) == (["B"], 500)


@pytest.mark.parametrize(
    ("returned", "said"),
    [
        ([1], "1 answer"),
        ([1, 2, 3, 4], "4 answers"),
        (iter([1]), "1 answer"),
        (itertools.repeat(1, 10**7), "3 answers or more"),
        (None, "None"),
        ({"a": 1, "b": 2}, "a dict"),
        ("ab", "a str"),
        (torch.tensor(1.0), "a Tensor"),
    ],
)
def test_a_wrong_number_of_answers_says_so(returned, said):
    cls = type("News", (Handler,), {"predict": lambda self, items: returned})
    (error,) = run(engine_for(cls), [1, 2])
    assert str(error) == (
        f"News.predict got 2 items and returned {said}. "
        "Return a list with one answer for each item."
    )


@pytest.mark.parametrize("answer", [itertools.repeat(0, 10**7), range(10**7)], ids=type)
def test_an_answer_that_may_never_end_is_refused(answer):
    cls = type("Endless", (Handler,), {"predict": lambda self, items: [{"values": answer}]})
    assert "an iterator of over 5,000,000 values" in str(run(engine_for(cls), [1])[0])


@pytest.mark.parametrize("error_details", [False, True])
def test_an_exceptions_text_reaches_a_caller_only_if_the_setting_asks(caplog, error_details):
    class Outer(Handler):
        def predict(self, items):
            raise run(engine_for(Recorder), items)[0]

    for cls in (Recorder, Outer):
        caplog.clear()
        job = Job([-1], stats=RequestStats("id-7"))
        (error,) = run(engine_for(cls, error_details=error_details), job)
        assert f"{cls.__name__}.predict raised " in str(error)
        assert ("negative" in str(error), "id-7" in str(error)) == (
            error_details,
            not error_details,
        )
        assert "negative" in caplog.text


def test_a_data_frame_is_its_rows():
    cls = type(
        "Table", (Handler,), {"predict": lambda _, items: pd.DataFrame({"a": items, "b": 0})}
    )
    assert run(engine_for(cls), [1, 2]) == [[{"a": 1, "b": 0}, {"a": 2, "b": 0}]]


@pytest.mark.parametrize("cost", [-1, float("nan"), float("inf"), None, "3"])
def test_a_senseless_cost_is_an_error(cost):
    cls = type("Priced", (Recorder,), {"cost": lambda self, item: cost})
    assert "Priced.cost must return a number" in str(run(engine_for(cls), [1])[0])


def exhaust_the_cpu():
    torch.empty(sys.maxsize // 8, dtype=torch.uint8)


def raiser(error):
    def exhaust():
        raise error

    return exhaust


class Cramped(Recorder):
    room = 8
    exhaust = staticmethod(raiser(MemoryError()))

    def check(self, items):
        if len(items) * max(items) > self.room:
            self.exhaust()


@pytest.mark.parametrize(
    "exhaust",
    [
        exhaust_the_cpu,
        lambda: bytearray(sys.maxsize // 8),
        raiser(torch.OutOfMemoryError("CUDA out of memory.")),
        raiser(RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED")),
    ],
)
def test_out_of_memory_halves_the_chunk_and_lowers_the_budget(exhaust):
    engine = engine_for(Cramped)
    engine.handler.exhaust = exhaust
    assert run(engine, [1] * 64) == [[2] * 64]
    assert [len(chunk) for chunk in engine.handler.chunks] == [32, 16, *[8] * 8]


def test_the_budget_recovers_slowly():
    engine = engine_for(Cramped)
    run(engine, [1] * 32)
    engine.handler.room, engine.handler.chunks = 1000, []
    run(engine, [1] * 4000)
    sizes = [len(chunk) for chunk in engine.handler.chunks]
    assert sizes[:8] == [8] * 8
    assert 32 in sizes


@given(st.lists(st.lists(st.integers(0, 10), max_size=20), max_size=6))
def test_only_an_item_too_large_by_itself_fails_for_memory(requests):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("surehand.core.engine.engine.release_memory", lambda: None)  # It is slow.
        results = run(engine_for(Cramped), *requests)
    for items, result in zip(requests, results, strict=True):
        if any(item > Cramped.room for item in items):
            assert result.code == "out_of_memory"
        else:
            assert result == [item * 2 for item in items]


def test_a_small_item_that_always_runs_out_does_not_shrink_later_chunks():
    class Poisoned(Recorder):
        def check(self, items):
            if -1 in items:
                raise MemoryError

    engine = engine_for(Poisoned)
    run(engine, [1] * 31, [-1])
    run(engine, [1] * 32)
    assert len(engine.handler.chunks[-1]) == 32


def test_an_error_that_only_mentions_memory_is_not_one():
    engine = engine_for(Cramped)
    engine.handler.exhaust = raiser(ValueError("cannot parse 'out of memory'"))
    assert run(engine, [9])[0].code == "model_failed"


class Slow(Recorder):
    def check(self, items):
        time.sleep(0.05)


def test_a_request_past_its_deadline_ends_between_chunks():
    engine = engine_for(Slow, max_batch_size=1)
    late, patient = run(engine, Job([9] * 1000, deadline=time.monotonic() + 0.1), [1, 2])
    assert (late.status, late.code, patient) == (504, "deadline_exceeded", [2, 4])
    assert len(engine.handler.chunks) < 10


def test_no_chunk_starts_that_might_outlast_the_hosts_patience():
    engine, job = engine_for(Slow, max_batch_size=1), Job([1] * 1000)
    engine.run([job], cutoff=time.monotonic() + 0.11)
    assert job.error.status == 504
    assert len(engine.handler.chunks) <= 1


def test_ctrl_c_leaves_the_engine_usable():
    engine = engine_for(Cramped)
    engine.handler.exhaust = raiser(KeyboardInterrupt())
    with pytest.raises(KeyboardInterrupt):
        run(engine, [99])
    assert run(engine, [1]) == [[2]]


def test_a_tuple_of_columns_is_not_dealt_out_as_answers():
    class Wrapped(Handler):
        def predict(self, texts):
            return [text.upper() for text in texts], [len(text) for text in texts]

    alice, bob = run(engine_for(Wrapped), ["alice"], ["bob"])
    for error in (alice, bob):
        assert "Return a list with one answer for each item" in str(error)
