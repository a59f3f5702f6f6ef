"""Streams in the engine, with no server."""

import asyncio
import datetime
import itertools
import math
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Union

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from support.engines import engine_for, run
from surehand import (
    Client,
    Done,
    Handler,
    InvalidInput,
    Request,
    RequestError,
    StreamHandler,
    Usage,
)
from surehand.core.engine import stream_runner, streams
from surehand.core.engine.scheduler import ChunkSize, Job
from surehand.core.engine.stepper import Stepper, stepper_of
from surehand.core.errors import CallerLeft, SetupError
from surehand.core.schema.signature import Signature


class Words(StreamHandler):
    def __init__(self):
        self.open = 0

    def stream(self, text: str, upper: bool = False) -> Iterator[str]:
        self.open += 1
        try:
            for word in itertools.repeat("on") if text == "endless" else text.split():
                if word == "BAD":
                    raise ValueError("a bad word")
                yield (word.upper() if upper else word) + " "
        finally:
            self.open -= 1


@dataclass(eq=False)
class Count:
    name: int
    length: int
    fault: str
    sent: int = 0


class Counter(StreamHandler):
    """Batches its steps. An item is a name, a length, and what goes wrong at its second step."""

    def __init__(self):
        self.open, self.steps = set(), []

    def cost(self, item):
        return item[1]

    def start_stream(self, item: list, offset: int = 0):
        if item[2] == "start":
            raise InvalidInput("it cannot start")
        state = Count(item[0] + offset, *item[1:])
        self.open.add(state)
        return state

    def step_streams(self, states):
        assert set(states) <= self.open
        self.steps.append((len(states), len(self.open), sum(each.length for each in self.open)))
        return [self._next(state, len(states)) for state in states]

    def _next(self, state, others):
        if state.sent == 1 and state.fault == "raise":
            raise InvalidInput(f"a secret of {state.name}")
        if state.fault == "memory" and others > 1:
            raise MemoryError
        if state.sent == 1 and state.fault == "return":
            return ValueError("this one only")
        if state.sent == state.length:
            return Done(usage=Usage(1, state.sent))
        state.sent += 1
        return [state.name, state.sent]

    def release_stream(self, state):
        self.open.remove(state)


def counted_to(name, length):
    return [[name, each + 1] for each in range(length)]


def streaming(items, **fields):
    return Job(items, streams=True, fails_items=True, **fields)


def started(engine, *jobs, steps=1):
    for job in jobs:
        engine.submit(job)
    for _ in range(steps):
        engine.step()


def test_pieces_are_streamed_or_joined():
    client = Client(Words)
    assert list(client.stream("a b", upper=True)) == ["A ", "B "]
    assert client.predict(["a b", "", "c"]) == ["a b ", "", "c "]
    assert Client(Counter).predict([[7, 2, ""]]) == [counted_to(7, 2)]


def test_a_handler_that_cannot_stream_sends_its_answer_as_one_piece():
    class Plain(Handler):
        def predict(self, items):
            return items

    assert list(Client(Plain).stream({"a": 1})) == [{"a": 1}]
    assert list(Client(Plain).stream(None)) == [None]


def test_a_failure_comes_after_the_pieces_before_it():
    pieces = Client(Words).stream("a BAD b")
    assert next(pieces) == "a "
    with pytest.raises(RequestError, match=r"Words\.stream raised ValueError: a bad word"):
        next(pieces)


def test_closing_the_iterator_closes_the_generator():
    client = Client(Words)
    pieces = client.stream("endless")
    assert (next(pieces), client.handler.open) == ("on ", 1)
    pieces.close()
    assert client.handler.open == 0


def test_an_iterator_may_be_dropped_during_another_step():
    class Dropping(Words):
        def stream(self, text: str):
            if text == "drop":
                held.clear()
            yield from super().stream(text)

    client = Client(Dropping)
    held = [client.stream("endless")]
    next(held[0])
    assert client.predict(["drop", "a b"]) == ["drop ", "a b "]
    assert client.handler.open == 0


def test_a_generator_cannot_leave_its_caller_in_inference_mode():
    import torch

    class Inferring(StreamHandler):
        def stream(self, item):
            with torch.inference_mode():
                yield from itertools.count()

    def abandons_a_stream():
        pieces = Client(Inferring).stream(1)
        next(pieces)
        pieces.close()
        return torch.is_inference_mode_enabled()

    with ThreadPoolExecutor(1) as thread:
        assert not thread.submit(abandons_a_stream).result()


def test_threads_each_get_their_own_pieces():
    client = Client(Counter, max_batch_size=3)
    with ThreadPoolExecutor(6) as threads:
        got = list(threads.map(lambda name: list(client.stream([name, 300, ""])), range(6)))
    assert got == [counted_to(name, 300) for name in range(6)]


def test_every_hook_takes_part():
    class Full(StreamHandler):
        async def preprocess(self, text: str):
            await asyncio.sleep(0)
            return text.split()

        def stream(self, words, request: Request):
            yield None
            yield from words
            yield Done(request.headers["x-last"])
            yield "never"

        def postprocess(self, word, mark: str = ""):
            return word + mark

    client = Client(Full).with_headers({"X-Last": "z"})
    assert list(client.stream("a b", mark="!")) == ["a!", "b!", "z!"]
    assert client.predict(["a", "b c"]) == ["az", "bcz"]


def test_the_answer_is_described_from_the_pieces():
    class Numbers(StreamHandler):
        def stream(self, count: int) -> Iterator[Union[float, Done]]:
            yield from range(count)

    assert Signature(Words).answer_annotation[0] is str
    assert Signature(Numbers).answer_annotation[0] == list[float]
    assert Client(Numbers).predict([0, 2]) == [[], [0, 1]]


async def async_stream(self, item):
    yield item


@pytest.mark.parametrize(
    ("hooks", "message"),
    [
        ({}, "has no stream method"),
        ({"stream": Words.stream, "predict": lambda self, items: items}, "would never be called"),
        ({"stream": async_stream}, "only load and preprocess may be async"),
        ({"stream": lambda self, item: "text", "examples": [1]}, "Yield the pieces instead"),
        (
            {"stream": Words.stream, "step_streams": lambda self, states: "x", "examples": ["a"]},
            "step_streams got 1 state",
        ),
    ],
)
def test_a_mistake_is_named_at_load(hooks, message):
    with pytest.raises(SetupError, match=message):
        Client(type("Wrong", (StreamHandler,), hooks))


def test_a_plain_handler_with_a_stream_is_told_its_base_class():
    with pytest.raises(SetupError, match="subclass StreamHandler"):
        Client(type("Wrong", (Handler,), {"stream": Words.stream}))


def test_a_newcomer_joins_between_steps_whatever_its_parameters():
    engine, first = engine_for(Counter), streaming([[1, 9, ""]])
    started(engine, first, steps=3)
    started(engine, second := streaming([[1, 9, ""]], parameters={"offset": 10}))
    assert engine.handler.steps[-1][0] == 2
    assert second.take_pieces() == [(0, [11, 1])]


def test_a_step_that_raises_fails_only_its_cause_and_those_that_have_sent():
    engine = engine_for(Counter)
    sent, good, bad = streaming([[1, 5, ""]]), Job([[2, 5, ""]]), Job([[3, 5, "raise"]])
    engine.run([sent, good, bad])
    assert good.answers == [counted_to(2, 5)]
    assert str(bad.error) == "instances[0]: a secret of 3"
    assert sent.take_pieces() == [(0, [1, 1])]
    assert sent.answers[0].code == "model_failed"
    assert "secret" not in str(sent.answers[0])


def test_running_out_of_memory_makes_items_wait():
    engine = engine_for(Counter)
    items = [[name, 2, "memory"] for name in range(4)]
    assert run(engine, items) == [[counted_to(name, 2) for name in range(4)]]


def test_a_limit_from_crash_recovery_applies():
    engine = engine_for(Counter)
    engine.limit_chunks(ChunkSize(items=2))
    run(engine, [[name, 2, ""] for name in range(5)])
    assert max(engine.handler.steps)[0] == 2


def test_a_stream_that_nobody_reads_pauses():
    engine, unread = engine_for(Words), streaming(["endless"])
    started(engine, unread, steps=1000)
    assert (len(unread.pieces), engine.has_work) == (256, False)
    assert run(engine, ["a b"]) == [["a b "]]
    unread.take_pieces()
    engine.step()
    assert unread.take_pieces() == [(0, "on ")]


class AsyncWords(Words):
    async def preprocess(self, text: str):
        self.preprocessed = getattr(self, "preprocessed", 0) + 1
        return text


@pytest.mark.parametrize("cls", [Words, AsyncWords])
@pytest.mark.parametrize("is_read", [False, True])
def test_a_large_request_leaves_places_for_others(cls, is_read):
    engine, large = engine_for(cls), Job(["endless"] * 1000, streams=not is_read)
    engine.submit(large)
    for _ in engine.steps([Job(["a " * 100])]):
        pass
    assert run(engine, Job(["a b"], deadline=time.monotonic() + 20)) == [["a b "]]
    assert not large.done
    assert getattr(engine.handler, "preprocessed", 0) < 100


def test_an_async_preprocess_reaches_every_item_of_a_large_request():
    engine = engine_for(AsyncWords, max_batch_size=2, max_concurrency=1)
    [answers] = run(engine, Job(["a", "BAD"] * 20, fails_items=True))
    assert answers[::2] == ["a "] * 20


def test_only_the_items_that_can_start_are_preprocessed():
    class Counting(Counter):
        preprocessed = 0

        def preprocess(self, item):
            self.preprocessed += 1
            return item

    engine = engine_for(Counting, max_batch_size=4)
    started(engine, Job([[1, 5, ""]] * 100))
    assert engine.handler.preprocessed == 4


def test_the_items_of_a_failed_step_are_halved_and_stay_batched():
    engine = engine_for(Counter)
    items = [[name, 50, "" if name else "raise"] for name in range(32)]
    [answers] = run(engine, Job(items, fails_items=True))
    assert answers[1:] == [counted_to(name, 50) for name in range(1, 32)]
    assert len(engine.handler.steps) < 7 * 50


def test_an_item_that_has_no_memory_to_start_waits():
    class Small(Counter):
        def start_stream(self, item: list):
            if len(self.open) == 2:
                raise MemoryError
            return super().start_stream(item)

    items = [[name, 3, ""] for name in range(6)]
    assert run(engine_for(Small), items) == [[counted_to(name, 3) for name in range(6)]]


def test_columns_are_not_taken_for_results():
    class Columns(Counter):
        def step_streams(self, states):
            return [each.name for each in states], [Done()] * len(states)

    jobs = [streaming([[name, 1, ""]]) for name in (1, 2)]
    started(engine_for(Columns), *jobs)
    assert [job.take_pieces() for job in jobs] == [[], []]


def test_what_a_generator_returns_is_its_last_piece():
    class Returns(StreamHandler):
        def stream(self, item):
            yield "a"
            return Done("c") if item else "b"

    assert Client(Returns).predict([0, 1]) == ["ab", "ac"]


def test_only_text_is_joined_and_none_is_no_piece():
    class Days(StreamHandler):
        def stream(self, item):
            yield from (1, 2, 3)

        def postprocess(self, day):
            return None if day == 2 else datetime.date(2020, 1, day)

    assert Client(Days).predict([0]) == [["2020-01-01", "2020-01-03"]]


def test_a_paused_stream_ends_only_when_its_place_is_needed(monkeypatch):
    monkeypatch.setattr(streams, "MAX_PAUSE_SECONDS", 0)
    engine, unread = engine_for(Counter, max_batch_size=1), streaming([[1, 1000, ""]] * 2)
    started(engine, unread, steps=300)
    assert not unread.done
    assert run(engine, [[2, 1, ""]]) == [[counted_to(2, 1)]]
    assert unread.error.code == "slow_reader"


def test_a_paused_stream_still_has_its_deadline():
    engine, job = engine_for(Words), streaming(["endless"])
    started(engine, job, steps=300)
    job.deadline = 0
    engine.step()
    assert (job.error.code, engine.handler.open, engine.busy) == ("deadline_exceeded", 0, False)


def test_an_endless_answer_is_refused(monkeypatch):
    monkeypatch.setattr(stream_runner, "MAX_JOINED_BYTES", 10_000)
    [error] = run(engine_for(Words), ["endless"])
    assert (error.status, "text/event-stream" in str(error)) == (413, True)
    assert run(engine_for(Words), ["a b"] * 1000) == [["a b "] * 1000]


def test_usage_comes_with_the_answer():
    [[answer]] = run(engine_for(Counter), Job([[1, 2, ""]], wants_usage=True))
    assert answer == (counted_to(1, 2), Usage(1, 2))


def test_the_queue_estimate_counts_a_batched_step_once(monkeypatch):
    engine, now = engine_for(Counter, max_batch_size=10), [0.0]
    step = engine.handler.step_streams

    def takes_a_second(states):
        now[0] += 1
        return step(states)

    monkeypatch.setattr(engine.handler, "step_streams", takes_a_second)
    monkeypatch.setattr(stream_runner.time, "monotonic", lambda: now[0])
    monkeypatch.setattr(engine.observer, "stream_answered", (shares := []).append)
    run(engine, [[1, 19, ""]])
    assert shares == [pytest.approx(2)]


def test_chunks_and_streams_share_the_time(monkeypatch):
    now, calls = [0.0], []

    def spend(name, seconds):
        now[0] += seconds
        calls.append(name)

    class Both(Handler):
        def predict(self, items, beams: int = 1):
            spend("predict", 5)
            return items

    class OneBeam(Stepper):
        def takes(self, parameters):
            return parameters["beams"] == 1

        def start(self, value, parameters):
            return value

        def step(self, states):
            spend("step", 1)
            return [None] * len(states)

    stepper_of.register(Both, lambda handler: OneBeam())
    monkeypatch.setattr(stream_runner.time, "monotonic", lambda: now[0])
    engine = engine_for(Both, max_batch_size=1)
    engine.submit(Job([1]))
    assert run(engine, Job([1, 2], {"beams": 2})) == [[1, 2]]
    assert calls[:7] == ["predict", *["step"] * 5, "predict"]


faults = st.sampled_from(["", "", "", "start", "return", "raise", "memory"])
requests = st.tuples(st.lists(st.tuples(st.integers(0, 6), faults), max_size=4), st.booleans())
actions = st.tuples(
    st.sampled_from(["submit", "step", "step", "pause", "cancel"]), st.integers(0, 9)
)


@settings(max_examples=200)
@given(
    st.lists(requests, min_size=1, max_size=6),
    st.lists(actions, max_size=40),
    st.integers(1, 5),
    st.sampled_from([None, 4, 10]),
)
def test_no_piece_is_lost_repeated_or_misdirected(requests, actions, places, max_cost):
    engine = engine_for(Counter, max_batch_size=places, max_batch_cost=max_cost)
    names = itertools.count()
    jobs = [
        Job([[next(names), *item] for item in items], streams=is_streamed, fails_items=True)
        for items, is_streamed in requests
    ]
    unsent, left = list(jobs), set()
    for action, number in actions:
        job = jobs[number % len(jobs)]
        if action == "submit" and unsent:
            engine.submit(unsent.pop(0))
        elif action == "pause":
            job.is_reader_behind = not job.is_reader_behind
        elif action == "cancel" and job not in unsent and not job.done:
            engine.cancel(job, CallerLeft())
            left.add(job)
        else:
            engine.step()
    for job in jobs:
        job.is_reader_behind = False
    started(engine, *unsent)
    while engine.has_work:
        engine.step()

    assert all(job.done for job in jobs)
    assert not engine.handler.open
    for stepped, open_now, cost in engine.handler.steps:
        assert stepped <= open_now <= places
        assert open_now == 1 or cost <= (max_cost or math.inf)
    may_share_a_fault = any(item[2] in ("raise", "memory") for job in jobs for item in job.items)
    for job in jobs:
        pieces = job.take_pieces()
        for index, (name, length, fault) in enumerate(job.items):
            got = [piece for at, piece in pieces if at == index]
            assert got == counted_to(name, length)[: len(got)]
            if job in left:
                continue
            answer = job.answers[index]
            if fault == "start" or (fault in ("return", "raise") and length):
                assert isinstance(answer, RequestError)
            elif isinstance(answer, RequestError):
                assert got
                assert may_share_a_fault
            else:
                assert (got if job.streams else answer or []) == counted_to(name, length)
