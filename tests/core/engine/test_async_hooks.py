"""Async `load`, `preprocess` and `postprocess`."""

import asyncio
import gc
import sys
import threading
import time
import weakref
from collections import UserDict, namedtuple
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from PIL import Image

from support.engines import engine_for, run
from surehand import Client, Handler, RequestError
from surehand.core.engine.scheduler import Job
from surehand.core.errors import CallerLeft
from surehand.core.telemetry import RequestStats
from surehand.testing import SetupError


class Lookups(Handler):
    """An item that is "hang" never returns from preprocess. It counts the calls under way."""

    def __init__(self):
        self.running = self.most = self.started = 0
        self.hanging, self.cancelled = threading.Event(), threading.Event()

    async def preprocess(self, item):
        self.started += 1
        self.running += 1
        self.most = max(self.most, self.running)
        try:
            if item == "hang":
                self.hanging.set()
                await asyncio.Event().wait()
            await asyncio.sleep(0)
            return item
        except asyncio.CancelledError:
            self.cancelled.set()
            raise
        finally:
            self.running -= 1

    def predict(self, items):
        return items


def test_the_hooks_share_the_loop_on_which_load_ran():
    class Shared(Handler):
        examples = ["a"]

        async def load(self, model_dir, device):
            self.loop = asyncio.get_running_loop()
            return str.upper

        async def preprocess(self, text: str):
            return text, asyncio.get_running_loop() is self.loop

        def predict(self, pairs):
            return [(self.model(text), is_same) for text, is_same in pairs]

        async def postprocess(self, pair, ending: str = ""):
            return [pair[0] + ending, pair[1] and asyncio.get_running_loop() is self.loop]

    async def inside_another_loop():
        return Client(Shared).predict(["a"], ending="!")

    assert asyncio.run(inside_another_loop()) == [["A!", True]]


def test_a_handler_with_no_async_hook_starts_no_thread():
    class Plain(Handler):
        def predict(self, items):
            return [[thread.ident for thread in threading.enumerate()]] * len(items)

    before = {thread.ident for thread in threading.enumerate()}
    assert set(Client(Plain).predict([1])[0]) <= before


def test_a_client_that_is_dropped_frees_its_handler_and_its_thread():
    before = set(threading.enumerate())
    client = Client(Lookups)
    client.predict([1])
    [thread], handler = set(threading.enumerate()) - before, weakref.ref(client.handler)
    del client
    gc.collect()
    thread.join(30)
    assert handler() is None
    assert not thread.is_alive()


@pytest.mark.parametrize("error", [KeyError("gone"), SystemExit(3)])
def test_an_async_load_that_raises_is_a_setup_error(error):
    class Broken(Lookups):
        async def load(self, model_dir, device):
            raise error

    with pytest.raises(SetupError, match=f"Broken.load failed: {type(error).__name__}"):
        Client(Broken)


@pytest.mark.parametrize("hook", ["predict", "cost"])
def test_other_hooks_may_not_be_async(hook):
    async def method(self, items): ...

    with pytest.raises(SetupError, match="Only load, preprocess and postprocess may be async"):
        Client(type("Eager", (Lookups,), {hook: method}))


@pytest.mark.parametrize(("settings", "most"), [({}, 64), ({"max_concurrency": 3}, 3)])
def test_calls_overlap_up_to_max_concurrency(settings, most):
    engine = engine_for(Lookups, **settings)
    assert run(engine, *[list(range(100))] * 2) == [list(range(100))] * 2
    assert engine.handler.most == most


def test_lookups_go_on_during_predict_but_not_without_bound():
    class Slow(Lookups):
        seen = None

        def predict(self, items):
            if self.seen is None:
                before, give_up = self.started, time.monotonic() + 30
                self.resume.set()
                while (self.started == before or self.running) and time.monotonic() < give_up:
                    time.sleep(0.001)
                self.seen = before, self.started
            return items

        async def preprocess(self, item):
            if item:
                await asyncio.to_thread(self.resume.wait)
            return await super().preprocess(item)

    Slow.resume = threading.Event()
    engine = engine_for(Slow, max_concurrency=4, max_batch_size=8)
    assert run(engine, list(range(500))) == [list(range(500))]
    before, during = engine.handler.seen
    assert before < during <= 1 + 4 + 8


def test_a_small_request_does_not_wait_for_a_large_ones_lookups():
    engine = engine_for(Lookups, max_concurrency=4)
    large = Job(list(range(5000)))
    engine.submit(large)
    engine.step()
    assert run(engine, ["small"]) == [["small"]]
    assert not large.done
    engine.cancel(large, CallerLeft())


def test_a_hung_lookup_fails_alone_at_its_deadline_and_the_log_says_where(caplog):
    engine = engine_for(Lookups)
    hung = Job(["a", "hang"], deadline=time.monotonic() + 0.5)
    engine.submit(hung)
    assert run(engine, ["b"]) == [["b"]]
    while not hung.done:
        engine.step()
    assert hung.error.status == 504
    assert engine.handler.cancelled.wait(30)
    assert "instances[1]: preprocess was still waiting at the deadline" in caplog.text
    assert "await asyncio.Event().wait()" in caplog.text


def test_a_hook_that_ignores_its_cancellation_gives_up_its_place():
    class Stubborn(Lookups):
        async def preprocess(self, item):
            try:
                return await super().preprocess(item)
            except asyncio.CancelledError:
                await asyncio.sleep(3600)

    engine = engine_for(Stubborn, max_concurrency=1)
    engine.submit(hung := Job(["hang"]))
    engine.step()
    assert engine.handler.hanging.wait(30)
    engine.cancel(hung, CallerLeft())
    assert run(engine, Job(["a"], deadline=time.monotonic() + 30)) == [["a"]]


def test_one_threads_hung_request_holds_up_no_other_thread():
    client = Client(Lookups)
    hung = Job(["hang"])
    with ThreadPoolExecutor(9) as threads:
        waiting = threads.submit(client._engine.run, [hung])
        assert client.handler.hanging.wait(30)
        assert list(threads.map(client.predict, [[n] for n in range(50)])) == [
            [n] for n in range(50)
        ]
        assert not waiting.done()
        client._engine.cancel(hung, CallerLeft())


def test_a_warm_up_that_hangs_ends_at_the_timeout():
    with pytest.raises(SetupError, match="failed on its own examples: the request ran out of time"):
        Client(type("Stuck", (Lookups,), {"examples": ["hang"]}), timeout=0.2)


@pytest.mark.parametrize("error", [ValueError(), SystemExit(), asyncio.CancelledError()])
def test_whatever_a_hook_raises_fails_only_its_request(error):
    class Raising(Lookups):
        async def postprocess(self, item):
            if item == "bad":
                raise error
            return item

    bad, good = run(engine_for(Raising), ["a", "bad"], ["b"])
    assert f"instances[1]: Raising.postprocess raised {type(error).__name__}" in str(bad)
    assert good == ["b"]


def test_a_stray_task_that_exits_does_not_stop_the_loop():
    async def leave():
        sys.exit(1)

    class Stray(Lookups):
        async def postprocess(self, item):
            self.task = asyncio.ensure_future(leave())
            await asyncio.wait([self.task])
            return type(self.task.exception()).__name__

    assert Client(Stray, timeout=30).predict([1]) == ["SystemExit"]


Pair = namedtuple("Pair", "row")


@dataclass(frozen=True)
class Record:
    row: object


@pytest.mark.parametrize("zeros", [np.zeros, torch.zeros])
@pytest.mark.parametrize(
    "wrap", [lambda row: {"row": row}, Pair, Record, lambda row: UserDict(row=row)]
)
def test_a_later_chunk_cannot_overwrite_an_answer_that_awaits_postprocess(zeros, wrap):
    class Reusing(Handler):
        buffer, second_chunk = zeros((1, 1)), threading.Event()

        def predict(self, items):
            self.buffer[0, 0] = items[0]
            if items == [2]:
                self.second_chunk.set()
            return [wrap(self.buffer[0])]

        async def postprocess(self, answer):
            await asyncio.to_thread(self.second_chunk.wait)
            return answer

    assert Client(Reusing, max_batch_size=1).predict([1, 2]) == [{"row": [1]}, {"row": [2]}]


def test_an_image_that_shares_a_reused_array_is_copied_too():
    class Reusing(Handler):
        buffer, second_chunk = np.zeros((1, 1), np.uint8), threading.Event()

        def predict(self, items):
            self.buffer[0, 0] = items[0]
            if items == [2]:
                self.second_chunk.set()
            return [Image.fromarray(self.buffer)]

        async def postprocess(self, image):
            await asyncio.to_thread(self.second_chunk.wait)
            return image.getpixel((0, 0))

    assert Client(Reusing, max_batch_size=1).predict([1, 2]) == [1, 2]


def test_async_hooks_run_in_inference_mode():
    class InPlace(Handler):
        def predict(self, items):
            return torch.tensor(items)

        async def postprocess(self, number):
            await asyncio.sleep(0)
            return number.add_(1)

    assert Client(InPlace).predict([1, 2]) == [2, 3]


def test_predict_pauses_while_postprocess_is_behind():
    class Stuck(Handler):
        predicted = 0

        def predict(self, items):
            self.predicted += len(items)
            return items

        async def postprocess(self, item):
            await asyncio.Event().wait()

    engine = engine_for(Stuck, max_concurrency=4, max_batch_size=8)
    engine.submit(job := Job(list(range(1000))))
    while engine.has_work:
        engine.step()
    assert engine.handler.predicted == 16
    engine.cancel(job, CallerLeft())


def test_a_traced_request_has_spans_for_each_hook():
    class Traced(Lookups):
        def postprocess(self, item):
            return item

    job = Job(list(range(10)), stats=RequestStats(spans=[]))
    run(engine_for(Traced), job)
    for hook in ("preprocess", "predict", "postprocess"):
        assert sum(span.items for span in job.stats.spans if span.name == hook) == 10


def test_a_context_variable_does_not_pass_from_one_call_to_the_next():
    tenant = ContextVar("tenant", default=None)

    class Setting(Lookups):
        async def preprocess(self, item):
            found = tenant.get()
            tenant.set(item)
            return found

    assert run(engine_for(Setting, max_concurrency=1), ["a"], ["b"], ["c"]) == [[None]] * 3


def test_a_plain_preprocess_may_give_predict_coroutines_to_run():
    class Gathering(Handler):
        def preprocess(self, item):
            return asyncio.sleep(0, item)

        def predict(self, lookups):
            return [asyncio.run(each) for each in lookups]

    assert Client(Gathering).predict([1, 2]) == [1, 2]


def test_one_request_cannot_take_every_place():
    engine = engine_for(Lookups)
    engine.submit(hung := Job(["hang"] * 100))
    engine.step()
    assert engine.handler.hanging.wait(30)
    assert run(engine, Job(["a"], deadline=time.monotonic() + 10)) == [["a"]]
    engine.cancel(hung, CallerLeft())


def test_threads_that_never_return_do_not_use_up_the_places():
    release = threading.Event()

    class Threaded(Lookups):
        async def preprocess(self, item):
            return await asyncio.to_thread(release.wait if item == "hang" else lambda: item)

    engine = engine_for(Threaded, max_concurrency=2)
    try:
        run(engine, Job(["hang"] * 2, deadline=time.monotonic() + 0.2))
        assert run(engine, Job(["a"], deadline=time.monotonic() + 10)) == [["a"]]
    finally:
        release.set()


def test_a_slow_first_predict_does_not_count_against_the_warm_ups_lookups():
    class Compiling(Handler):
        examples = [1]

        def predict(self, items):
            time.sleep(1.2)
            return items

        async def postprocess(self, item):
            return await asyncio.sleep(0.1, item)

    assert Client(Compiling, timeout=1)._engine.items_answered == 1


def test_a_plain_hook_that_an_async_one_inherits_never_runs_beside_predict():
    class Tokenizing(Handler):
        is_predicting = False

        def preprocess(self, item):
            return self.is_predicting

        def predict(self, items):
            self.is_predicting = True
            time.sleep(0.02)
            self.is_predicting = False
            return items

    class WithLookup(Tokenizing):
        async def preprocess(self, item):
            await asyncio.sleep(item / 500)
            return super().preprocess(item)

    assert Client(WithLookup).predict(range(40)) == [False] * 40


def test_a_forgotten_await_is_named():
    class Forgetful(Lookups):
        async def postprocess(self, item):
            return asyncio.sleep(0, item)

    with pytest.raises(RequestError, match=r"answered with a coroutine\. Await it"):
        Client(Forgetful).predict([1])
