import threading
import time

from hypothesis import given
from hypothesis import strategies as st

from support.engines import Recorder, engine_for, run
from support.servers import at_once
from surehand import Handler
from surehand.core.engine.scheduler import Job
from surehand.core.errors import NotReady
from surehand.testing import Client

requests = st.lists(st.lists(st.integers(0, 60), max_size=80), max_size=8)
limits = st.fixed_dictionaries(
    {"max_batch_size": st.integers(1, 12), "max_batch_cost": st.none() | st.integers(1, 200)}
)


@given(requests, limits)
def test_every_item_runs_once_within_the_limits_and_answers_keep_their_order(requests, limits):
    engine = engine_for(Recorder, **limits)
    assert run(engine, *requests) == [[item * 2 for item in items] for items in requests]
    chunks = engine.handler.chunks
    assert sorted(item for chunk in chunks for item in chunk) == sorted(
        item for items in requests for item in items
    )
    for chunk in chunks:
        assert 0 < len(chunk) <= limits["max_batch_size"]
        assert len(chunk) == 1 or len(chunk) * max(chunk) <= (limits["max_batch_cost"] or 1e9)
    assert not engine.busy


@given(
    st.lists(
        st.tuples(
            st.lists(st.integers(-1, 30), max_size=40),
            st.integers(0, 2),
            st.integers(0, 4),
            st.booleans(),
        ),
        max_size=10,
    ),
    limits,
)
def test_requests_may_come_and_go_between_any_two_steps(script, limits):
    engine, expected, ended = engine_for(Recorder, **limits), {}, []
    for items, offset, steps, leaves in script:
        job = Job(items, {"offset": offset})
        engine.submit(job)
        for _ in range(steps):
            ended += engine.step()
        if leaves and not job.done:
            engine.cancel(job, NotReady("gone"))
            expected[job] = 503
        else:
            expected[job] = 500 if -1 in items else [item * 2 + offset for item in items]
    ended += engine.step()
    while engine.busy:
        ended += engine.step()
    assert {job: job.error.status if job.error else job.answers for job in ended} == expected
    assert len(ended) == len(script)


def test_items_are_sorted_by_cost_across_requests():
    engine = engine_for(Recorder, max_batch_size=3)
    run(engine, [50, 1], [2, 51], [52, 3])
    assert sorted(map(sorted, engine.handler.chunks)) == [[1, 2, 3], [50, 51, 52]]


def test_cheap_items_fill_the_budget_and_one_over_it_runs_alone():
    engine = engine_for(Recorder, max_batch_cost=20)
    run(engine, [5, 99, 5, 10, 5, 10, 5])
    assert engine.handler.chunks == [[99], [10, 10], [5, 5, 5, 5]]


def test_only_equal_parameters_share_a_call():
    engine = engine_for(Recorder)
    parameters = [{}, {"offset": 1}, {"offset": "0"}, {"offset": 1.0}]
    answers = run(engine, *(Job([n], each) for n, each in enumerate(parameters)))
    assert answers == [[0], [3], [4], [7]]
    assert sorted(map(sorted, engine.handler.chunks)) == [[0, 2], [1, 3]]


def test_a_small_request_passes_a_large_one():
    engine = engine_for(Recorder, max_batch_size=4)
    large, small = Job([9] * 400), Job([1])
    engine.submit(large)
    engine.step()
    engine.submit(small)
    assert engine.step() == [small]


def test_a_small_request_does_not_wait_for_a_large_ones_items_in_its_own_chunk():
    engine = engine_for(Recorder, max_batch_size=4)
    engine.submit(Job([1] * 400))
    engine.step()
    run(engine, [2], [3])
    assert engine.handler.chunks[1:] == [[3, 2]]


def test_a_stream_of_small_requests_does_not_starve_a_large_one():
    engine, large = engine_for(Recorder, max_batch_size=1), Job([9] * 20)
    engine.submit(large)
    for _ in range(45):
        engine.submit(Job([1]))
        engine.step()
    assert large.answers == [18] * 20


def test_a_huge_request_is_preprocessed_a_window_at_a_time():
    class Counting(Recorder):
        held = most_held = 0

        def preprocess(self, item):
            self.held += 1
            self.most_held = max(self.most_held, self.held)
            return item

        def postprocess(self, answer):
            self.held -= 1
            return answer

    engine = engine_for(Counting, max_batch_size=8)
    run(engine, [1] * 10_000)
    assert engine.handler.most_held == 8 * 32


def test_slow_preprocessing_gives_others_their_turn():
    class Slow(Recorder):
        def preprocess(self, item):
            time.sleep(0.06 if item == 9 else 0)
            return item

    engine, small = engine_for(Slow), Job([1])
    engine.submit(Job([9] * 1000))
    engine.step()
    engine.submit(small)
    assert engine.step() == [small]


def test_threads_share_chunks_and_never_enter_the_handler_together():
    class Exclusive(Handler):
        inside, sizes = threading.Lock(), []

        def predict(self, items):
            assert self.inside.acquire(blocking=False)
            time.sleep(0.02)
            self.sizes.append(len(items))
            self.inside.release()
            return items

    client = Client(Exclusive)
    assert at_once(lambda n: client.predict([n]), range(64)) == [[n] for n in range(64)]
    assert max(Exclusive.sizes) > 1


def test_hooks_run_in_order_without_gradients():
    import torch

    class Tracing(Handler):
        def __init__(self):
            self.calls = []

        def note(self, hook, value):
            self.calls.append((hook, value, torch.is_grad_enabled()))

        def preprocess(self, text: str, times: int = 1):
            self.note("preprocess", text)
            return text * times

        def cost(self, text):
            self.note("cost", text)
            return 1

        def predict(self, texts):
            self.note("predict", texts)
            return map(str.upper, texts)

        def postprocess(self, text, *, end="."):
            self.note("postprocess", text)
            return text + end

    client = Client(Tracing)
    assert client.predict(["a"], times="2", end="!") == ["AA!"]
    assert client.handler.calls == [
        ("preprocess", "a", False),
        ("cost", "aa", False),
        ("predict", ["aa"], False),
        ("postprocess", "AA", False),
    ]
