"""Every mix of plain and async hooks gives each item its own answer or its own error."""

import asyncio
from collections import Counter
from unittest import mock

from hypothesis import given
from hypothesis import strategies as st

from support.engines import engine_for, run
from surehand import Handler, Request, RequestError
from surehand.core.engine.scheduler import Job
from surehand.core.telemetry import RequestStats

STAGES = ["validate", "preprocess", "cost", "predict", "memory", "postprocess"]


def fail_in(stage, item):
    if item["fails_in"] == stage:
        raise MemoryError if stage == "memory" else RequestError(stage, status=422)


class Steps(Handler):
    def __init__(self):
        self.chunks = []

    def prepare(self, item: dict, request: Request):
        fail_in("preprocess", item)
        return {**item, "seen_by": [request.id]}

    def cost(self, item):
        fail_in("cost", item)
        return item["number"]

    def predict(self, items, requests: list[Request]):
        self.chunks.append(len(items))
        for item, request in zip(items, requests):
            item["seen_by"].append(request.id)  # A retry must not see this change.
        for item in items:
            fail_in("predict", item)
            fail_in("memory", item)
        return items

    def finish(self, item, request: Request):
        fail_in("postprocess", item)
        return [item["number"], *item["seen_by"], request.id]


class Plain(Steps):
    preprocess, postprocess = Steps.prepare, Steps.finish


class AsyncBoth(Steps):
    async def preprocess(self, item: dict, request: Request):
        for _ in range(item["number"] % 4):
            await asyncio.sleep(0)
        return self.prepare(item, request)

    async def postprocess(self, item, request: Request):
        for _ in range(item["number"] % 3):
            await asyncio.sleep(0)
        return self.finish(item, request)


class AsyncPreprocess(Steps):
    preprocess, postprocess = AsyncBoth.preprocess, Steps.finish


class AsyncPostprocess(Steps):
    preprocess, postprocess = Steps.prepare, AsyncBoth.postprocess


class OverPlain(AsyncBoth, Plain):
    """Its async hooks override plain ones, so they do not run beside `predict`."""


items = st.tuples(st.integers(0, 20), st.sampled_from([None] * 20 + STAGES))


@mock.patch("surehand.core.engine.engine.release_memory", int)  # It is slow.
@given(
    st.sampled_from([Plain, AsyncPreprocess, AsyncPostprocess, AsyncBoth, OverPlain]),
    st.lists(st.tuples(st.lists(items, max_size=40), st.booleans()), min_size=1, max_size=5),
    st.integers(1, 6),
    st.integers(1, 6),
    st.none() | st.integers(1, 40),
)
def test_each_item_gets_its_own_outcome(handler, requests, size, concurrency, budget):
    engine = engine_for(
        handler, max_batch_size=size, max_concurrency=concurrency, max_batch_cost=budget
    )
    jobs = [
        Job(
            [n if stage == "validate" else {"number": n, "fails_in": stage} for n, stage in sent],
            stats=RequestStats(f"id{number}"),
            fails_items=fails_items,
        )
        for number, (sent, fails_items) in enumerate(requests)
    ]
    for (sent, fails_items), job, outcome in zip(requests, jobs, run(engine, *jobs)):
        if not fails_items and any(stage for _, stage in sent):
            assert isinstance(outcome, RequestError)
            continue
        assert Counter(job.answered) == Counter(range(len(sent)))
        for index, ((number, stage), answer) in enumerate(zip(sent, outcome)):
            if not stage:
                assert answer == [number, *[job.stats.id] * 3]
            else:
                assert answer.status == {"validate": 400, "memory": 500}.get(stage, 422)
                assert str(answer).startswith(f"instances[{index}]: ")
    assert max(engine.handler.chunks, default=0) <= size
    assert not engine.busy


def test_a_bad_parameter_still_fails_the_whole_request():
    [error] = run(engine_for(Plain), Job([{}], {"colour": 1}, fails_items=True))
    assert 'unknown parameter "colour"' in str(error)


def test_the_log_has_only_the_first_few_of_a_requests_failures(caplog):
    job = Job([{"number": 1}] * 100, fails_items=True)
    [errors] = run(engine_for(Plain), job)
    assert {error.code for error in errors} == {"model_failed"}
    assert caplog.text.count("Plain.preprocess raised KeyError") == 10
